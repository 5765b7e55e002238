import itertools
import random

from promalloc.model.layered_dict import LayeredDict


def test_it_behaves_as_a_dict_and_its_copies_are_independent():
    chance, layered, plain, copies = random.Random(1), LayeredDict(), {}, []
    for number in range(3000):
        key = str(chance.randrange(600))
        layered[key] = plain[key] = number
        if number % 700 == 699:
            gone = set(chance.sample(sorted(plain), 50))
            layered, plain = layered.without(gone), {key: plain[key] for key in plain if key not in gone}
        if number % 50 == 0:
            copies.append((layered.copy(), plain.copy()))
    for (old, old_plain), (new, new_plain) in itertools.pairwise(copies):
        assert list(old.items()) == list(old_plain.items()) and len(old) == len(old_plain)
        pairs = [(old_plain.get(key), new_plain.get(key)) for key in old_plain | new_plain]
        assert set(new.changes_since(old)) == {pair for pair in pairs if pair[0] != pair[1]}
