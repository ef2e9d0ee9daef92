"""The processes that make and keep native sandboxes.

    owner -- zygote -- monitor -- init -- the agent's programs, and the verifier

The owner is the shellcamp process that wants sandboxes. Read `zygote.py`, `monitor.py` and `init.py` in that
order, which is the order in which they fork each other. They build a sandbox from these parts of Linux:

- A *namespace* gives a group of processes its own copy of something that is otherwise shared: the mounts, the
  process ids, the network, the host name (UTS), or shared memory and message queues (IPC).
- A *capability* is one of root's rights, such as to mount or to change a file's owner.
- A *user namespace* has its own user ids, which its *id maps* translate to those outside. Its root has
  capabilities only over what belongs to that namespace.
- An *overlay* is a file system that shows read-only folders (the image's layers) as one tree, and writes all
  changes to a separate *upper* folder.
- A *cgroup* limits the memory, the CPU time and the number of a group of processes.
- A *seccomp filter* makes chosen system calls fail, for a process and for all its descendants.

These modules run in a bare interpreter, which is cheap to fork, so they import only the standard library and
each other (`warm.py` has the one exception). Everything is imported at the start, because a later import
would read the sandbox's files.
"""
