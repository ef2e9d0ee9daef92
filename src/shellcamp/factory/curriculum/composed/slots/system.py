"""The slots that hold no file: values, accounts, processes, variables, a web server and a repository."""

import base64
import shlex
from collections.abc import Callable
from functools import cached_property

from shellcamp.factory.curriculum.case import lines, quote
from shellcamp.factory.curriculum.composed.scene import Phrase, Scene
from shellcamp.factory.curriculum.composed.slots.filler import Slot, SlotContext, number_phrase
from shellcamp.factory.curriculum.composed.slots.texts import sentence


def value_type(draw: Callable[[Scene], Phrase | str]) -> type[Slot]:
    """Make the type of slot for a plain value."""

    class ValueSlot(Slot):
        def __init__(self, scene: Scene, context: SlotContext) -> None:
            super().__init__(scene, context)
            value = draw(scene)
            self.whole = value if isinstance(value, Phrase) else Phrase(value, value)

    return ValueSlot


def _message(scene: Scene) -> Phrase:
    text = scene.choice(
        (sentence(scene), scene.word("messages"), scene.word("messages"), scene.word("events"))
    )
    return scene.literal(text.capitalize() if scene.chance(0.3) else text)


def _name(scene: Scene, name: str) -> Phrase:
    return Phrase(name, scene.named(name))


def _thing(scene: Scene, name: str, *nouns: str) -> Phrase:
    """Make the phrase for something that a request calls by its name, or as in "the user alice"."""
    bare = scene.named(name)
    return Phrase(name, scene.choice((bare, f"{scene.choice(nouns)} {bare}")), bare)


class SecretSlot(Slot):
    """A message that the request gives only in an encoded form."""

    def __init__(self, scene: Scene, context: SlotContext) -> None:
        super().__init__(scene, context)
        self.base64 = _name(scene, base64.b64encode(_message(scene).shell.encode()).decode())


class AccountSlot(Slot):
    """A user, who is one of several that the task adds to /etc/passwd, with their groups."""

    def __init__(self, scene: Scene, context: SlotContext) -> None:
        super().__init__(scene, context)
        scene.changes_accounts = True
        self._users = [scene.fresh("people") for _ in range(scene.randint(3, 14))]
        self._groups = [scene.fresh("teams") for _ in range(scene.randint(3, 6))]
        self.whole = _thing(scene, self._users[0], "user", "the user")
        self.group = _thing(scene, self._groups[0], "group", "the group")
        """A group of which the user is a member."""
        self.othergroup = _thing(scene, self._groups[1], "group", "the group")
        """A group of which the user is no member."""
        self.newuser = _name(scene, scene.fresh("people"))
        self.newgroup = _name(scene, scene.fresh("teams"))

    def finish(self) -> None:
        scene = self.scene
        first = scene.randint(1100, 1900)
        users, groups = [], []
        for number, name in enumerate(scene.sample(self._users, len(self._users)), first):
            shell = scene.choice(("/bin/bash", "/bin/bash", "/bin/sh", "/bin/zsh", "/usr/sbin/nologin"))
            users.append(f"{name}:x:{number}:{number}::{scene.choice(('/home', '/srv'))}/{name}:{shell}")
            groups.append(f"{name}:x:{number}:")
        for index, name in enumerate(self._groups):
            members = self._users[index : index + scene.randint(2, 3)]
            groups.append(f"{name}:x:{first + 50 + index}:{','.join(members)}")
        scene.commands.insert(0, f"printf %s {quote(lines(users))} >> /etc/passwd")
        scene.commands.insert(0, f"printf %s {quote(lines(groups))} >> /etc/group")


_DAEMONS = "/opt/daemons"


class DaemonSlot(Slot):
    """A program that runs in the background, beside another that must be left alone."""

    def __init__(self, scene: Scene, context: SlotContext) -> None:
        super().__init__(scene, context)
        self._name = scene.fresh("daemons")
        self._copies = 1
        self.other = scene.fresh("daemons")
        self.whole = _thing(scene, self._name, "the process", "process")

    @cached_property
    def several(self) -> None:
        """Start the program more than once."""
        self._copies = self.scene.randint(2, 9)

    def finish(self) -> None:
        scene = self.scene
        scene.make_folder(_DAEMONS)
        for name, copies in ((self.other, 1), (self._name, self._copies)):
            # A process is named after the link that started it. The loop waits until it has that name.
            start = f"{_DAEMONS}/{name} 86400 &> /dev/null &"
            wait = f"while read -r name < /proc/$!/comm && [[ $name != {name} ]]; do :; done"
            scene.commands.append(f"ln -s /bin/sleep {_DAEMONS}/{name}")
            scene.commands.append(f"for _ in {{1..{copies}}}; do {start} {wait}; done")


class VariableSlot(Slot):
    """An environment variable that is set."""

    def __init__(self, scene: Scene, context: SlotContext) -> None:
        super().__init__(scene, context)
        self.start = scene.choice(
            ("APP", "DB", "API", "BUILD", "MY", "CI", "LOG", scene.word("projects").upper())
        )
        name, other = (f"{self.start}_{word.upper()}" for word in scene.words("settings", 2))
        for key in (name, other):
            scene.env[key] = f"{scene.fresh('things')}{scene.choice(('', '-', '_'))}{scene.randint(2, 999)}"
        self.whole = Phrase(name, scene.choice((f"${name}", scene.named(name))), scene.named(name))
        self.newname = scene.choice(("", "MY_", "APP_")) + scene.fresh("things").upper()


_SERVER = r"""
$server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:$ARGV[0]", Listen => 9, ReuseAddr => 1) or die;
exit if fork; close STDOUT; close STDERR;
while ($client = $server->accept) {
  ($method, $path) = split " ", <$client>; $length = 0;
  while (<$client>) { $length = $1 if /^content-length: (\d+)/i; last if /^\r?$/ }
  read $client, $data, $length;
  ($status, $body) = $path eq $ARGV[1] ? ($ARGV[2], "$ARGV[3]\n") : ("404 Not Found", "not found\n");
  $body = "$method $data: $body" if $method !~ /GET|HEAD/;
  print $client "HTTP/1.0 $status\r\nServer: $ARGV[4]\r\nContent-Length: ", length $body, "\r\n\r\n";
  print $client $body if $method ne "HEAD"; close $client;
}"""
"""A web server of one page. It is in Perl, which every Debian has, and which starts in a few milliseconds."""


class PageSlot(Slot):
    """The address of a page that a server on the sandbox's own loopback serves."""

    def __init__(self, scene: Scene, context: SlotContext) -> None:
        super().__init__(scene, context)
        self.port = scene.randint(3000, 9999)
        self.name = scene.stem() + scene.choice((".txt", ".html", ".json", ".csv"))
        self._path = scene.choice(("/", "/", "/api/", "/files/")) + self.name
        self._status = "200 OK"
        self.whole = _name(
            scene, f"http://{scene.choice(('localhost', '127.0.0.1'))}:{self.port}{self._path}"
        )

    @cached_property
    def odd(self) -> None:
        """Let the page have any status."""
        self._status = f"{self.scene.choice((200, 201, 202, 400, 401, 403, 410, 429, 500, 502, 503))} Status"

    def finish(self) -> None:
        scene = self.scene
        arguments = [str(self.port), self._path, self._status, sentence(scene), scene.word("daemons")]
        scene.commands.append(f"perl -MIO::Socket::INET -e {shlex.join([_SERVER, *arguments])}")


class RepositorySlot(Slot):
    """A git repository in the working folder, with a few commits."""

    def __init__(self, scene: Scene, context: SlotContext) -> None:
        super().__init__(scene, context)
        self.whole = Phrase(".", scene.wording("[this|the] [repo|repository|git repo|project]"))
        self._names = [scene.stem() + scene.choice((".py", ".js", ".md", ".txt", ".c")) for _ in range(3)]
        self._authors = [name.capitalize() for name in scene.words("people", 3)]
        self._subjects = scene.words("commits", scene.randint(5, 16))
        self._time = 1_600_000_000 + scene.randint(0, 10**8)
        self._stream: list[str] = []
        """What `git fast-import` reads after the commits of the current branch."""
        self._commands: list[str] = []
        self.current = "main"
        self.file = _name(scene, self._names[0])
        """A file that is tracked."""
        self.author = _name(scene, self._authors[0])
        self.newbranch = _name(scene, self._branch_name())
        self.newtag = _name(
            scene, f"v{scene.randint(2, 9)}.{scene.randint(0, 9)}{scene.choice(('', '.0', '.1'))}"
        )
        self.message = scene.literal(scene.fresh("commits"))
        self.url = f"https://git.example/{scene.word('people')}/{scene.word('projects')}.git"

    def _branch_name(self) -> str:
        prefix = self.scene.choice(("", "", "", "feature/", "feature-", "fix/", "bugfix-"))
        return prefix + self.scene.fresh(self.scene.choice(("branches", "branches", "things")))

    def _commit(self, branch: str, subject: str, name: str, parent: str = "") -> str:
        """Write a commit that changes one file, as `git fast-import` reads it."""
        author = self.scene.choice(self._authors)
        self._time += self.scene.randint(3600, 200_000)
        text = f"{sentence(self.scene)}\n"
        return (
            f"commit refs/heads/{branch}\n"
            f"committer {author} <{author.lower()}@mail.example> {self._time} +0000\n"
            f"data {len(subject) + 1}\n{subject}\n{parent}M 644 inline {name}\ndata {len(text)}\n{text}"
        )

    @cached_property
    def elsewhere(self) -> None:
        """Give the current branch another name than main."""
        self.current = self._branch_name()

    @cached_property
    def branch(self) -> Phrase:
        """Another branch, which is one commit ahead."""
        name = self._branch_name()
        parent = f"from refs/heads/{self.current}\n"
        self._stream.append(
            self._commit(name, self.scene.fresh("commits"), f"{self.scene.stem()}.txt", parent)
        )
        return _thing(self.scene, name, "branch", "the branch")

    def _reference(self, name: str) -> None:
        self._stream.append(f"reset refs/{name}\nfrom refs/heads/{self.current}\n")

    @cached_property
    def merged(self) -> Phrase:
        """Another branch, which has no commits of its own."""
        name = self._branch_name()
        self._reference(f"heads/{name}")
        return _thing(self.scene, name, "branch", "the branch")

    @cached_property
    def branches(self) -> None:
        """Add some branches."""
        for _ in range(self.scene.randint(1, 9)):
            self._reference(f"heads/{self._branch_name()}")

    @cached_property
    def tag(self) -> Phrase:
        """One of some tags."""
        names = [f"v1.{number}" for number in self.scene.sample(range(12), self.scene.randint(2, 5))]
        for name in names:
            self._reference(f"tags/{name}")
        return _name(self.scene, names[0])

    def _append(self, name: str) -> Phrase:
        self._commands.append(f"echo {sentence(self.scene)} >> {name}")
        return _name(self.scene, name)

    @cached_property
    def modified(self) -> Phrase:
        """A tracked file that has been changed."""
        return self._append(self._names[1])

    @cached_property
    def staged(self) -> Phrase:
        """A tracked file whose change is staged."""
        phrase = self._append(self._names[2])
        self._commands.append(f"git add {phrase.shell}")
        return phrase

    @cached_property
    def untracked(self) -> Phrase:
        """A file that git does not know."""
        return self._append(self.scene.stem() + self.scene.choice((".txt", ".py", ".md", ".json")))

    @cached_property
    def stashed(self) -> None:
        """Put a change into the stash."""
        self._append(self._names[0])
        self._commands.append("git stash -q")

    @cached_property
    def remote(self) -> None:
        """Add the remote `origin`."""
        self._commands.append(f"git remote add origin {self.url}")

    def finish(self) -> None:
        scene = self.scene
        user = f"[user]\n\tname = {self._authors[1]}\n\temail = {self._authors[1].lower()}@mail.example\n"
        scene.write("~/.gitconfig", f"{user}[init]\n\tdefaultBranch = main\n")
        commits = [
            self._commit(self.current, subject, self._names[index % len(self._names)])
            for index, subject in enumerate(self._subjects)
        ]
        stream = quote("".join([*commits, *self._stream]))
        scene.commands += [
            f"git init -q --template= -b {self.current}",
            f"git fast-import --quiet <<< {stream}",
            "git reset -q --hard",
            *self._commands,
        ]


SYSTEM_SLOTS: dict[str, type[Slot]] = {
    "n": value_type(lambda scene: number_phrase(scene, scene.choice((2, 3, 3, 3, 4, 5, 5, 6, 7)))),
    "word": value_type(lambda scene: scene.literal(scene.fresh(scene.choice(("things", "terms", "fruits"))))),
    "name": value_type(lambda scene: _name(scene, scene.stem())),
    "subdir": value_type(lambda scene: _name(scene, scene.fresh("folders"))),
    "filename": value_type(lambda scene: _name(scene, scene.stem() + scene.word("suffixes"))),
    "person": value_type(lambda scene: scene.fresh("people")),
    "message": value_type(_message),
    "date": value_type(Scene.date),
    "ip": value_type(Scene.address),
    "secret": SecretSlot,
    "user": AccountSlot,
    "proc": DaemonSlot,
    "var": VariableSlot,
    "url": PageSlot,
    "repo": RepositorySlot,
}
"""The slots that hold no path, by the name that texts call them."""
