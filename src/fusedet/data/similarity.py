"""Grouping images by what they show: the copies of a photo, and the frames of a clip.

An image is described, as by a perceptual hash, by the cosine transform of a grey thumbnail. The
coefficients keep their values here. Two images are then alike only if they also differ from the
data's mean image in the same way, so that a background which all of them share does not count.
"""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft, sparse
from scipy.sparse.csgraph import connected_components, dijkstra, minimum_spanning_tree

from fusedet.data.images import THUMBNAIL_SIDE
from fusedet.data.reading.names import plain_split, words_of
from fusedet.data.records import Record

Array = NDArray[Any]

ALIKE = 0.7
"""The similarity, of at most 1, from which two images belong together."""

_CELLS = THUMBNAIL_SIDE**2
_APPEARANCE_BYTES = _CELLS + _CELLS // 8
# Photos have most of their energy in their lowest frequencies, and noise has it in all.
_FREQUENCIES = np.indices((THUMBNAIL_SIDE, THUMBNAIL_SIDE)).reshape(2, -1)
_WEIGHTS = np.hypot(*_FREQUENCIES).clip(0.1, 6).astype(np.float32)
_MIRROR = np.where(_FREQUENCIES[1] % 2, -1, 1).astype(np.float32)
_NOISE = 2 * float(_WEIGHTS @ _WEIGHTS)  # of one grey level in each of two thumbnails
# All pairs are compared up to the first count. Beyond it, they are within buckets of the second.
_ALL_PAIRS, _BUCKET, _TREES = 2048, 512, 6
_CROWDED_SHARE, _LEAST_BOX_OVERLAP, _PHOTOS_OF_A_CHAIN = 0.4, 0.3, 2.5
# Of neighbours in a numbered series: the typical similarity in a clip, and that at a cut.
_FEWEST_FRAMES, _LOOSELY_ALIKE, _SAME_SCENE, _CUT = 3, 0.4, 0.5, 0.3
_GAIN_OF_NEIGHBOURS = 0.15
_NEAREST_FRAMES = 8

# Roboflow exports a photo's augmented copies as NAME_jpg.rf.HASH.jpg.
_COPY_MARK = re.compile(r"(_(jpe?g|png|bmp))?\.rf\.[0-9a-f]{32}", re.IGNORECASE)
# Label Studio puts a hash before each name. A camera or a size may follow a frame's number.
_UPLOAD_MARK = re.compile(r"[0-9a-f]{8}-")
_VIEW_MARK = re.compile(r"(?<=\d)([-_ ]((cam|camera|view|ch)[-_]?\d+|\d+x\d+))+$", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)(\d+)\D*")
_VIDEO_NAME = re.compile(
    r"[-_.](mp4|mov|avi|mkv|webm|m4v|mpe?g|wmv)(?![a-z])|(?<![a-z])(clip|video|sequence)[-_ ]?\d",
    re.IGNORECASE,
)
_VIDEO_WORDS = {"frame", "frames", "clip", "video", "vid", "seq", "sequence"}


class Sighting(NamedTuple):
    """An image, or what a checkpoint has kept of one."""

    digest: str
    appearance: bytes
    """See `appearance_of`. It is empty if it is not known."""
    path: Path | None = None

    @classmethod
    def of(cls, record: Record) -> "Sighting":
        return cls(record.digest, appearance_of(record), record.path)


def appearance_of(record: Record) -> bytes:
    """The thumbnail, and a bit for each of its cells that says whether a box touches it."""
    if not record.thumbnail:
        return b""
    boxed = np.zeros((THUMBNAIL_SIDE, THUMBNAIL_SIDE), dtype=bool)
    for x0, y0, x1, y1 in (record.training_objects()[0] * (THUMBNAIL_SIDE - 1e-6)).astype(int):
        boxed[y0 : y1 + 1, x0 : x1 + 1] = True
    return record.thumbnail + np.packbits(boxed).tobytes()


class Similarity:
    """The groups among some images, in time and memory that are about linear in their number.

    Attributes:
        photos: Each image's label, which it shares with exact copies and with Roboflow's.
        groups: Each image's label, which it shares with all that are alike or of its clip.
        order: The images' indices, with the frames of a clip next to each other.
    """

    def __init__(self, images: Sequence[Sighting]) -> None:
        known = [i for i, image in enumerate(images) if image.appearance]
        table = np.zeros((len(images), _APPEARANCE_BYTES), dtype=np.uint8)
        content = np.frombuffer(b"".join(images[i].appearance for i in known), dtype=np.uint8)
        table[known] = content.reshape(-1, _APPEARANCE_BYTES)
        thumbnails = table[:, :_CELLS].reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
        spectra = fft.dctn(thumbnails.astype(np.float32), axes=(1, 2), norm="ortho")
        self._vectors, self._boxed = spectra.reshape(-1, _CELLS) * _WEIGHTS, table[:, _CELLS:]
        places = _places([image.path for image in images])
        self.order = np.array(sorted(range(len(images)), key=places.__getitem__), dtype=int)
        self._known = self.order[np.isin(self.order, known)]

        copies = [_equal([i.digest for i in images]), _equal([_photo(i.path) for i in images])]
        self.photos = _components(len(images), copies)
        if len(set(self.photos)) == 1:  # Then they all had one name, or say nothing by looks.
            copies, self.photos = [], np.arange(len(images))
        shots = self._find_shots(copies)
        self._clips = list(self._find_clips(places))
        neighbours = [np.stack((clip[:-1], clip[1:])) for clip in self._clips]
        self.groups = _components(len(images), [_equal(shots + 1), *neighbours])

    def nearness(self, group: int, others: Array) -> Array:
        """Each of a group's images' highest similarity to those in the mask `others`.

        It is 1 for a copy of one, and for the frame beside one. Outside of the group it is 0.
        """
        inside = self.groups == group
        others = others & inside
        best = np.isin(self.photos, self.photos[others]).astype(np.float32)
        for bucket, scores in self._compared(self._known[inside[self._known]], with_boxes=True):
            best[bucket] = np.maximum(best[bucket], scores[:, others[bucket]].max(1, initial=0))
        for clip in self._clips:
            best[clip[1:][others[clip[:-1]]]] = best[clip[:-1][others[clip[1:]]]] = 1
        return best * inside

    def in_sequence(self, clip: Array) -> Array:
        """The indices of a mask of frames, by their names or, if those are shuffled, by looks."""
        named = self.order[clip[self.order]]
        links = []
        for bucket in self._buckets(named):
            own = self._vectors[bucket] - self._vectors[bucket].mean(0)
            squares = (own * own).sum(1) - 2 * own @ own.T
            nearest = squares.argpartition(min(_NEAREST_FRAMES, len(own) - 1))[:, :_NEAREST_FRAMES]
            links.append(np.stack((bucket.repeat(nearest.shape[1]), bucket[nearest].ravel())))
        a, b = np.unique(np.hstack(links), axis=1)
        lengths = [
            np.linalg.norm(self._vectors[a[part]] - self._vectors[b[part]], axis=1) + 1
            for part in np.array_split(np.arange(len(a)), len(links))
        ]
        # From one end of each tree, along the most alike frames, to its other end.
        near = sparse.csr_matrix((np.hstack(lengths), (a, b)), (len(clip), len(clip)))
        graph = minimum_spanning_tree(near)
        parts = connected_components(graph, directed=False)[1]
        seen = named
        for _ in range(2):
            ends = seen[::-1][np.unique(parts[seen[::-1]], return_index=True)[1]]
            reach = dijkstra(graph, directed=False, indices=ends, min_only=True)
            seen = named[np.lexsort((reach[named], parts[named]))]
        by_names, by_looks = ((np.diff(self._vectors[o], axis=0) ** 2).sum() for o in (named, seen))
        return seen if 2 * by_looks < by_names else named

    def _find_shots(self, copies: Sequence[Array]) -> Array:
        """Labels for the images that are linked by what they show."""
        count = len(self.photos)
        shots = _components(count, [*copies, *self._links(self._known)])
        for crowd in np.flatnonzero(np.bincount(shots) > max(2, _CROWDED_SHARE * count)):
            # What links so many may be one of two backgrounds, or objects too small for a
            # thumbnail. Unlike a clip, such photos fall apart when compared among themselves.
            members = self._known[shots[self._known] == crowd]
            pieces = _components(count, [*copies, *self._links(members, with_boxes=True)])
            changes = self._vectors[members].var(axis=0).sum() > _NOISE if len(members) else False
            in_chains = len(set(self.photos[members])) >= _PHOTOS_OF_A_CHAIN * len(
                set(pieces[members])
            )
            if not (changes and in_chains):
                shots = np.where(shots == crowd, shots.max() + 1 + pieces, shots)
        return shots

    def _find_clips(self, places: Sequence[tuple[str, int]]) -> Iterator[Array]:
        """The runs of numbered files that are a video's frames, by their names and looks."""
        mean = self._vectors[self._known].sum(0) / max(1, len(self._known))
        folders = {name.rpartition("/")[0] for name, _ in places if name}
        for name, members in itertools.groupby(self.order, key=lambda index: places[index][0]):
            frames, ending = np.array(list(members)), "/".join(name.split("/")[-2:])
            # The one folder of all the images may be named for anything.
            if _VIDEO_NAME.search(ending if len(folders) > 1 else ending.rpartition("/")[2]):
                yield frames
                continue
            # One copy stands for each photo.
            frames = frames[np.diff(self.photos[frames], prepend=-1) != 0]
            own = self._vectors[frames]
            if not name or len(frames) < _FEWEST_FRAMES or not own.any():
                continue
            steps = _paired(own[:-1], own[1:])
            changes = np.median(np.minimum(steps, _paired(own[:-1] - mean, own[1:] - mean)))
            far = np.median(_paired(own - mean, np.roll(own, len(own) // 2, axis=0) - mean))
            named = not _VIDEO_WORDS.isdisjoint(words_of(ending))
            in_sequence = changes >= max(_LOOSELY_ALIKE, far + _GAIN_OF_NEIGHBOURS)
            own_scene = changes >= _SAME_SCENE and len(frames) <= _CROWDED_SHARE * len(places)
            if in_sequence or own_scene or (named and np.median(steps) >= _LOOSELY_ALIKE):
                yield from np.split(frames, 1 + np.flatnonzero(steps < _CUT))

    def _links(self, indices: Array, with_boxes: bool = False) -> Iterator[Array]:
        """Pairs [2, K] that connect the alike images. There are few, however many are alike."""
        for bucket, scores in self._compared(indices, with_boxes):
            labels = connected_components(sparse.csr_array(scores >= ALIKE), directed=False)[1]
            yield bucket[_equal(labels + 1)]

    def _compared(self, indices: Array, with_boxes: bool) -> Iterator[tuple[Array, Array]]:
        """Buckets of the images, each with the similarities of all of its pairs."""
        if len(indices) < 2:
            return
        mean = self._vectors[indices].mean(0)
        for bucket in self._buckets(indices):
            own = self._vectors[bucket]
            scores = np.minimum(_similarities(own, own), _similarities(own - mean, own - mean))
            if with_boxes:
                boxed = np.unpackbits(self._boxed[bucket], axis=1).astype(np.float32)
                shared, areas = boxed @ boxed.T, boxed.sum(1)
                scores *= shared >= _LEAST_BOX_OVERLAP * (areas[:, None] + areas - shared)
            else:
                flipped = own * _MIRROR
                mirrored = _similarities(own, flipped), _similarities(own - mean, flipped - mean)
                scores = np.maximum(scores, np.minimum(*mirrored))
            yield bucket, scores

    def _buckets(self, indices: Array) -> Iterator[Array]:
        """Neighbours by name, and then the leaves of trees that halve along random directions."""
        if len(indices) <= _ALL_PAIRS:
            yield indices
            return
        for start in range(0, len(indices), _BUCKET - 8):
            yield indices[start : start + _BUCKET]
        rng, depth = np.random.default_rng(0), (len(indices) // _BUCKET).bit_length()
        vectors = self._vectors[indices] * (_MIRROR > 0)  # which a mirror image shares
        for _ in range(_TREES):
            leaves = [np.arange(len(indices))]
            for heights in rng.standard_normal((depth, _CELLS), dtype=np.float32) @ vectors.T:
                ranked = (leaf[heights[leaf].argsort()] for leaf in leaves)
                leaves = [half for leaf in ranked for half in np.array_split(leaf, 2)]
            yield from (indices[leaf] for leaf in leaves)


def _similarities(a: Array, b: Array) -> Array:
    """1 for equal vectors and for those that are only noise, and about 0 for unrelated ones."""
    return (2 * a @ b.T + _NOISE) / ((a * a).sum(1)[:, None] + (b * b).sum(1) + _NOISE)


def _paired(a: Array, b: Array) -> Array:
    """`_similarities` row by row."""
    return (2 * (a * b).sum(1) + _NOISE) / ((a * a + b * b).sum(1) + _NOISE)


def _equal(keys: Any) -> Array:
    """Pairs [2, K] that connect the indices of equal keys, except of empty ones."""
    first: dict[Any, int] = {}
    pairs = [(first.setdefault(key, index), index) for index, key in enumerate(keys) if key]
    return np.array(pairs, dtype=int).reshape(-1, 2).T


def _components(count: int, links: Sequence[Array]) -> Array:
    pairs = np.hstack([np.empty((2, 0), dtype=int), *links])
    graph = sparse.coo_array((np.ones(pairs.shape[1], dtype=bool), tuple(pairs)), (count, count))
    return connected_components(graph, directed=False)[1]


def original_name(path: Path) -> str:
    """A file's name without Roboflow's hash."""
    return re.sub(r"\.rf\.[0-9a-f]{32}", "", path.name)


def _photo(path: Path | None) -> str:
    if path is None or original_name(path) == path.name:
        return ""
    return f"{_without_splits(path.parent)}/{original_name(path)}"


@functools.lru_cache(4096)
def _without_splits(folder: Path) -> str:
    """A folder's path, made the same for every split."""
    return "/".join(part for part in folder.parts if part != "images" and not plain_split(part))


def _places(paths: Sequence[Path | None]) -> list[tuple[str, int]]:
    """For each file, the series of numbered ones that it belongs to, and its number."""
    stems = [_COPY_MARK.sub("", path.stem) if path else "" for path in paths]
    starts = Counter(stem[:9] for stem in set(stems))

    def place(path: Path, stem: str) -> tuple[str, int]:
        if _UPLOAD_MARK.match(stem) and starts[stem[:9]] == 1:  # A shared one is a clip's name.
            stem = stem[9:]
        numbered = _NUMBERED.fullmatch(_VIEW_MARK.sub("", stem))
        prefix, number = (numbered[1], int(numbered[2])) if numbered else (stem, 0)
        return f"{_without_splits(path.parent)}/{prefix}", number

    return [place(path, stem) if path else ("", 0) for path, stem in zip(paths, stems, strict=True)]
