"""The guard's use of a real store, counted for 1,024 simulated ranks."""

import pytest
import torch.distributed as dist

from suresave.distributed.guard.local_ranks import FolderStore
from suresave.distributed.guard.status_exchange import Mailbox
from suresave.distributed.guard.verdict import Status
from suresave.distributed.job_store import JobStore
from tests.distributed.jobs import CountingStore

if not hasattr(dist, "HashStore"):
    pytest.skip("torch for Windows has no HashStore", allow_module_level=True)


@pytest.mark.skipif(not hasattr(dist.HashStore, "check"), reason="needs a newer torch")
def test_a_question_costs_each_of_1024_ranks_a_few_operations():
    store = dist.HashStore()
    clients = [CountingStore(store) for _ in range(1024)]
    asker, *others = mailboxs = [Mailbox(JobStore(client, "guard/")) for client in clients]

    assert not any(mailbox.next_notice() for mailbox in mailboxs)
    assert {client.calls.total() for client in clients} == {1}

    assert [mailbox.post({"kind": "question"}) for mailbox in mailboxs].count(True) == 1
    for rank, mailbox in enumerate(others, 1):
        assert mailbox.next_notice() == {"kind": "question"}
        mailbox.add_status("answers", Status(rank, "collective"))
    assert len(asker.statuses("answers")) == 1023
    assert max(client.calls.total() for client in clients) <= 6


@pytest.mark.parametrize("kind", ["torch 2.0's operations", "folder"])
def test_the_mailbox_works_on_simpler_stores(kind, tmp_path):
    store = CountingStore(dist.HashStore(), hidden=("append", "check"))
    store = FolderStore(str(tmp_path)) if kind == "folder" else store
    first, second = Mailbox(JobStore(store)), Mailbox(JobStore(store))
    assert (first.post({"number": 1}), second.post({"number": 2})) == (True, False)
    assert (second.next_notice(), second.next_notice()) == ({"number": 1}, None)
    statuses = [Status(0, "working", "é\n"), Status(1, "finished")]
    first.add_status("answers", statuses[0])
    second.add_status("answers", statuses[1])
    assert first.statuses("answers") == statuses
    for name in ("answers", "never used"):
        first.store.delete_list(name)
        assert second.statuses(name) == []
