"""The hold-out parts no scene, and still has the size that was asked for."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from fusedet.data import similarity
from fusedet.data.similarity import Sighting, Similarity
from fusedet.data.split_record import ImageKey, SplitRecord
from fusedet.data.splitting import Splitter
from fusedet.errors import UserError
from tests.data.scenes import SIZE, clip, data_of, objects, photo, record, scenery

NO_RECORD = SplitRecord()


@pytest.fixture(autouse=True)
def _without_files(monkeypatch):
    monkeypatch.setattr(ImageKey, "of", lambda image: ImageKey(image.digest, image.path.stem))


def split(records, earlier=NO_RECORD, same_run=False, fold=None, **others):
    data = data_of(records, **others)
    splitter = Splitter(data, earlier, same_run)
    splitter.hold_out(0.2, fold)
    splitter.mark_leaks(trains=True)
    return data


def places(data, records):
    index = {image.path: place for place, image in enumerate(records)}
    splits = (data.splits["train"], data.splits.get("val", []))
    return [np.array([index[image.path] for image in own]) for own in splits]


NAMES = {
    "by clip": lambda clip, frame: f"clip{clip}_{frame}.jpg",
    "by folder": lambda clip, frame: f"take{clip}/{frame:04}.jpg",
    "counted through": lambda clip, frame: f"frame_{12 * clip + frame}.jpg",
    "scrambled": lambda clip, frame: f"{(12 * clip + frame) * 7919 % 1000:x}zz-photo.jpg",
}


@pytest.mark.parametrize("name", NAMES.values(), ids=NAMES)
@pytest.mark.parametrize("count", [2, 3, 10])
def test_no_clip_is_on_both_sides(name, count):
    records = [r for n in range(count) for r in clip(n, 12, lambda frame, n=n: name(n, frame))]
    train, val = places(data := split(records), records)
    assert {*train // 12}.isdisjoint(val // 12)
    assert len(val) == 12 * max(1, round(0.2 * count))
    assert not {image.path for image in data.splits["val"]} & data.leaked


def hashed(*numbers):
    return hashlib.sha256(repr(numbers).encode()).hexdigest()[:8]


@pytest.mark.parametrize(
    "name",
    [
        lambda clip, frame: f"clip{clip}_{frame:04}_left.jpg",
        lambda clip, frame: f"clip{clip}_{frame:04}_cam1_640x480.jpg",
        lambda clip, frame: f"{hashed(clip, frame)}-clip{clip}_{frame}.jpg",
        lambda clip, frame: f"{hashed(clip)}-video1_{frame}.jpg",
        lambda clip, frame: f"video{clip}/{frame}.jpg",
    ],
)
def test_a_fast_clip_is_known_by_its_name_whatever_surrounds_the_number(name):
    records = [r for n in range(10) for r in clip(n, 12, lambda i, n=n: name(n, i), pan=6)]
    train, val = places(split(records), records)
    assert {*train // 12}.isdisjoint(val // 12)
    assert len(val) == 24


def test_photos_are_no_clip_for_the_name_of_their_one_folder():
    data = split([photo(n, f"video_2024/{n}.jpg") for n in range(60)])
    assert len(set(data.groups.values())) == 60


@pytest.mark.parametrize("pan", [0.5, 2, 4])
def test_a_clip_with_random_names_is_put_in_order_by_its_looks(pan):
    records = list(clip(1, 120, lambda frame: f"{hashed(frame)}{hashed(-frame)}.jpg", pan))
    train, val = places(data := split(records), records)
    assert len(val) == 24
    assert abs(train[:, None] - val).min() > 1
    assert not {image.path for image in data.splits["val"]} & data.leaked


def test_of_joined_folders_with_a_clip_each_a_whole_one_is_held_out():
    folders = [list(clip(n, 20, lambda i, n=n: f"d{n}/frame_{i}.jpg")) for n in range(5)]
    data = data_of(records := [image for folder in folders for image in folder])
    data.unsplit = folders
    Splitter(data, NO_RECORD, False).hold_out(0.2)
    train, val = places(data, records)
    assert (len(train), len(val), len({*val // 20})) == (80, 20, 1)


def test_a_stretch_is_no_leak_beside_other_photos():
    records = list(clip(1, 100, lambda frame: f"frame_{frame}.jpg"))
    others = [photo(n, f"other/p{n}.jpg") for n in range(30)]
    first = split(records, test=others)
    resumed = split(records + others, SplitRecord.of(first), same_run=True)
    for data in (first, resumed):
        assert not {image.path for image in data.splits["val"]} & data.leaked


def test_a_stretch_leaves_every_class_to_train_on():
    frames = [list(clip(1, 100, lambda frame: f"{frame}.jpg", labels=label)) for label in (0, 1)]
    train, val = places(split(records := frames[0][:85] + frames[1][85:]), records)
    assert val.tolist() == list(range(20))
    assert train.max() == 99


def test_a_videos_name_joins_frames_that_do_not_look_alike():
    records = [photo(n, f"walk{n // 8}_mp4-{n % 8}_jpg.rf.{n:032x}.jpg") for n in range(80)]
    train, val = places(split(records), records)
    assert {*train // 8}.isdisjoint(val // 8)


def test_copies_stay_together_even_if_encoded_again_or_mirrored():
    def mirrored(n):
        boxes = objects(n)[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [SIZE[0], 0] * 2
        return record(f"turned-{7 * n % 40}x.jpg", ImageOps.mirror(scenery(n)), boxes)

    records = [*map(photo, range(40)), *map(mirrored, range(40))]
    records += [photo(n, f"upload{13 * n % 40}.jpg", quality=50) for n in range(40)]
    train, val = places(split(records), records)
    assert {*train % 40}.isdisjoint(val % 40)
    assert 12 <= len(val) <= 42


BACKGROUNDS = {
    "plain": lambda n: (Image.new("L", SIZE, 220), objects(n)),
    "textured": lambda n: (scenery(0), objects(n)),
    "two": lambda n: (scenery(n % 2), objects(n)),
    "tiny objects": lambda n: (scenery(0), objects(n, side=1.5, count=2)),
}


@pytest.mark.parametrize("scene", BACKGROUNDS.values(), ids=BACKGROUNDS)
def test_independent_photos_on_one_background_give_the_asked_share(scene):
    data = split([record(f"IMG_{n}.jpg", *scene(n)) for n in range(120)])
    assert 16 <= len(data.splits["val"]) <= 34
    assert not data.gap
    assert not {image.path for image in data.splits["val"]} & data.leaked


@pytest.mark.parametrize("pan", [0, 0.5, 2])
def test_of_one_clip_a_stretch_is_held_out_behind_a_gap(pan):
    records = list(clip(0, 100, lambda frame: f"{frame}.jpg", pan))
    train, val = places(data := split(records), records)
    assert val.tolist() == list(range(80, 100))
    assert 64 <= train.max() < 77
    assert len(train) + len(data.gap) == 80
    assert "one clip" in " ".join(data.notes)
    again = split(records, SplitRecord.of(data), same_run=True)
    assert [own.tolist() for own in places(again, records)] == [train.tolist(), val.tolist()]


def test_with_one_clip_for_each_class_every_class_is_trained_on_and_scored():
    records = [r for n in (0, 1) for r in clip(n, 40, lambda i, n=n: f"c{n}/{i}.jpg", labels=n)]
    train, val = places(split(records), records)
    assert val.tolist() == [*range(32, 40), *range(72, 80)]
    assert {*train // 40} == {0, 1}
    assert (train % 40).max() < 30


def test_images_that_an_earlier_run_only_validated_on_can_be_trained_on():
    first = split([*map(photo, range(100))])
    splits = split(first.splits["val"], SplitRecord.of(first)).splits
    assert len(splits["train"]) > len(splits["val"]) > 0


@pytest.mark.parametrize("of_clip", [False, True])
def test_a_new_run_holds_out_nothing_like_what_an_earlier_one_trained_on(of_clip):
    def export(name):
        if of_clip:
            return list(clip(0, 60, name))
        return [photo(n, name(n)) for n in range(60)]

    before, after = export(lambda n: f"a{n}.jpg"), export(lambda n: f"task7-{n + 500}.jpg")
    first = split(before)
    record = SplitRecord.unpacked(SplitRecord.of(first).packed())
    val = places(split(after, record), after)[1]
    assert len(val) >= 5
    assert {*val}.isdisjoint(places(first, before)[0])


def test_given_splits_stay_and_their_leaks_are_marked():
    frames = [r for n in range(4) for r in clip(n, 10, lambda frame, n=n: f"c{n}/{frame}.jpg")]
    val, train = [*frames[:30:5], *frames[30:]], [r for n, r in enumerate(frames[:30]) if n % 5]
    data = split(train, val=val)
    assert data.splits == {"train": train, "val": val}
    assert [image.path in data.leaked for image in val] == [True] * 6 + [False] * 10


def test_folds_part_the_images_by_group_and_share_out_a_rare_class():
    records = [r for n in range(6) for r in clip(n, 6, lambda frame, n=n: f"c{n}_{frame}.jpg")]
    records += [photo(n, labels=n < 103) for n in range(100, 124)]
    folds = [places(split(records, fold=(n, 3)), records)[1] for n in (1, 2, 3)]
    assert sorted(np.concatenate(folds)) == list(range(60))
    for val in folds:
        assert 19 <= len(val) <= 21
        assert {*np.bincount(val[val < 36] // 6)} <= {0, 6}
        assert len({*val} & {36, 37, 38}) == 1
    with pytest.raises(UserError, match=r"folds=3, but .* only 2 different scenes"):
        split(records[:12], fold=(1, 3))


def test_the_folds_of_one_clip_are_its_stretches():
    records = list(clip(0, 60, lambda frame: f"{frame}.jpg"))
    train, val = places(split(records, fold=(2, 3)), records)
    assert val.tolist() == list(range(20, 40))
    assert {18, 19, 40, 41}.isdisjoint(train)


def test_many_images_are_compared_only_in_buckets_which_find_the_copies(monkeypatch):
    sizes, compare, rng = [], similarity._similarities, np.random.default_rng(0)
    monkeypatch.setattr(
        similarity, "_similarities", lambda a, b: sizes.append(len(a)) or compare(a, b)
    )
    pixels = rng.integers(20, 230, (1500, 256))
    pixels = np.vstack((pixels, pixels + rng.integers(-3, 4, pixels.shape))).astype(np.uint8)
    like = photo(0)
    images = [
        replace(like, path=Path(f"{n}.jpg"), digest="", thumbnail=p.tobytes())
        for n, p in enumerate(pixels)
    ]
    groups = Similarity([*map(Sighting.of, images)]).groups
    assert (groups[:1500] == groups[1500:]).all()
    assert len(set(groups)) == 1500
    assert max(sizes) <= 512
