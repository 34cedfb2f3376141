"""Acting as another user changes the calling thread alone, and only for a while."""

import os
import pwd
from concurrent.futures import ThreadPoolExecutor

import pytest

from ngnd.system import thread_ids
from ngnd.system.credentials import Credentials

pytestmark = pytest.mark.skipif(os.getuid() != 0, reason="only root can change its user")


def own_ids():
    return os.getresuid(), os.getresgid(), os.getgroups()


@pytest.mark.parametrize("real_ids", [False, True])
def test_only_the_calling_thread_changes_its_user(real_ids):
    nobody, before = pwd.getpwnam("nobody"), own_ids()
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(own_ids).result() == before
        with Credentials("nobody", None).assume(real_ids=real_ids):
            uids, gids, groups = own_ids()
            assert other_thread.submit(own_ids).result() == before
    assert uids == (nobody.pw_uid if real_ids else 0, nobody.pw_uid, 0)
    assert gids[:2] == (nobody.pw_gid if real_ids else os.getgid(), nobody.pw_gid)
    assert groups == [nobody.pw_gid]
    assert own_ids() == before


def test_a_call_that_succeeds_without_changing_the_user_is_an_error(monkeypatch):
    monkeypatch.setattr(thread_ids, "syscall", lambda *arguments: 0)
    with pytest.raises(OSError, match="cannot act as another user"):
        thread_ids.set_uids(1, 1, 0)
