"""What runs inside a Python, api or handler job. Standard library only, on Python 3.9 or later.

Every job pays for these imports. So a module that few jobs need is imported where it is used,
`_thread` stands in for `threading`, and `TYPE_CHECKING = False` for an import of `typing`.

A job that is running during an upgrade takes those late imports from the new release. Keep the
paths and entry points of `database`, `locks`, `log_handler` and `queue.queue` as they are, and
the methods that they call on the objects that they are given. The same goes for
`system.trust.only_root_can_change`.
"""
