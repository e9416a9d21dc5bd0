from worker.text.cache import SizedCache


def test_it_stays_within_its_size_and_keeps_what_is_used():
    cache = SizedCache(100_000)
    cache.put("used", "kept", 1000)
    for number in range(1000):
        cache.put(number, "value", 1000)
        assert cache.get("used") == "kept"
    assert cache.get(999) == "value"
    assert sum(cache.get(number) is not None for number in range(1000)) <= 100


def test_an_entry_that_is_too_large_pushes_nothing_out():
    cache = SizedCache(100_000)
    cache.put("small", 1, 10)
    for key in "abc":
        cache.put(key, 2, 60_000)
    assert (cache.get("small"), cache.get("c")) == (1, None)
