"""Readers and writers of other tools' file formats: ATIF, chat rows, Harbor jobs and Atropos."""
