from promalloc.model.hardware import Fault, GpuSpec, NodeSpec
from promalloc.model.node import DrainTarget
from promalloc.store import nodes as node_records


def test_faulty_nodes_and_the_last_drain_of_each_name_are_found(open_store, location):
    faulty = NodeSpec("a", gpus=(GpuSpec("GPU-a", 0, "L4", faults=(Fault("xid_79", 1.7e9),)),))
    sound = NodeSpec("b", labels={"faults": '"faults":['}, gpus=(GpuSpec("GPU-b", 0, "L4"),))
    store = open_store(location)
    with store.write() as transaction:
        transaction.put_nodes([(faulty, None), (sound, None)])
        transaction.set_drain(DrainTarget("node", "a"), "fans")
        transaction.set_drain(DrainTarget("node", "b"), None)
    with store.reading() as connection:
        assert node_records.with_faults(connection) == [faulty]
        assert node_records.with_faults(connection, ["b"]) == []
        a, b, c = node_records.drain_records(connection, ["a", "b", "c"]).values()
    assert (a.reason, b.reason, c.reason) == ("fans", None, None)
    assert c.revision < a.revision < b.revision
