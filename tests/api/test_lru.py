import pickle

from tensorkiln.driver.lru import Lru


def test_the_item_used_longest_ago_is_evicted_also_after_pickling():
    table = Lru(2)
    assert [table.put(key, key.upper()) for key in "ab"] == [False, False]
    assert table.get("a") == "A"
    table = pickle.loads(pickle.dumps(table))
    assert table.put("c", "C")
    assert table.items() == [("a", "A"), ("c", "C")]
    assert table.get("b") is None
