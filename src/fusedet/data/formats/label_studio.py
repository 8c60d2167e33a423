"""Reading Label Studio's JSON export: a list of tasks, with boxes in percent of the image."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from fusedet.data.formats.parsing import load_json, read_text
from fusedet.data.formats.raw import Corners, RawData, RawImage, box_around, brief, number, turned
from fusedet.data.reading.file_index import FileIndex
from fusedet.data.reading.names import IMAGE_SUFFIXES, address_path, cleaned, without_prefix
from fusedet.errors import UserError

_REGION = re.compile(r'"(rectangle|polygon)(labels)?"')
_SHAPES = ("rectangle", "rectanglelabels", "polygon", "polygonlabels", "labels")
_REMARKS = ("choices", "textarea", "rating", "number", "datetime", "taxonomy", "relation")
_GEOMETRY = ("x", "y", "width", "height", "points")

Result = Mapping[str, Any]


def read(files: FileIndex) -> RawData | None:
    data = RawData("Label Studio")
    exports = [path for path in files.with_suffix(".json") if _is_export(read_text(path))]
    for path, split in files.splits_of(exports).items():
        tasks = load_json(path)
        tags: set[str] = set()
        try:
            for index, task in enumerate(tasks):
                place = f"task [{index}]"
                tags.update(_tag(results[0]) for results in _regions(task) or ())
            for index, task in enumerate(tasks):
                place = f"task [{index}]"
                _add_task(data, files, path, split, place, task, tags)
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise UserError(
                f"{path}, {place} is not as Label Studio writes a task ({error!r}). "
                "Export the project again as JSON (not JSON-MIN), COCO or YOLO."
            ) from error
    data.classes = sorted(data.used_classes())
    return data if data.images or data.missing_images else None


def _is_export(text: str) -> bool:
    return text.lstrip().startswith("[") and bool(_REGION.search(text))


def _regions(task: Mapping[str, Any]) -> list[list[Result]] | None:
    """The results of each drawn shape, remarks last. None if nobody has finished the task."""
    # An export always has annotations, so a model's boxes count only in a file made for import.
    entries = task.get("predictions") if "annotations" not in task else None
    finished = [entry for entry in entries or task["annotations"] if not entry.get("was_cancelled")]
    if not finished:
        return None
    regions, remarks = defaultdict(list), defaultdict(list)
    # Where several people labelled a task, the latest counts.
    for index, result in enumerate(finished[-1]["result"]):
        if result["type"] in _REMARKS:
            remarks[result.get("id")].append(result)
        else:  # A bare shape and its labels are two results.
            geometry = repr([result["value"].get(key) for key in _GEOMETRY])
            key = geometry if result["type"] in ("rectangle", "polygon", "labels") else index
            regions[result.get("id"), key].append(result | {"index": index})
    return [results + (remarks[id] if id else []) for (id, _), results in regions.items()]


def _tag(result: Result) -> str:
    """The name of the image that a result lies on. Older versions also give its field."""
    return str(result.get("source") or result.get("to_name") or "").removeprefix("$")


def _add_task(
    data: RawData,
    files: FileIndex,
    path: Path,
    split: str | None,
    place: str,
    task: Mapping[str, Any],
    tags: Collection[str],
) -> None:
    if (regions := _regions(task)) is None:
        return
    if not (shown := _shown_images(task["data"], tags)):
        data.missing_images.append(
            f"{path}, {place}: no image of {brief(task['data'])} is known to be the labelled one "
            "(with several, each <Image> needs the name of its field)"
        )
        return
    images = {}
    for address in dict.fromkeys(a for addresses in shown.values() for a in addresses):
        if found := files.find_image(address, path, split):
            placed = split or files.split_of(found)
            images[address] = RawImage(found, path, placed, relative=True, written=address)
        else:
            data.missing_images.append(f"{path}, {place}: no image {address_path(address).name}")
    data.images += images.values()
    for results in regions:
        shape, within = results[0], f"{place}, result [{results[0]['index']}]"
        if (image := images.get(shown[_tag(shape)][shape.get("item_index") or 0])) is None:
            continue
        if shape["type"] in _SHAPES and {"points", "height"} & shape["value"].keys():
            image.add_box(within, _class_of(results), _corners(shape, f"{path}, {within}"))
        else:
            image.other_shapes.append(shape["type"])


def _shown_images(fields: Mapping[str, Any], tags: Collection[str]) -> dict[str, list[str]]:
    """The addresses that each labelled tag shows, or nothing if that cannot be told."""
    addresses = {}
    for key, value in fields.items():
        paths = [address_path(str(v)) for v in (value if isinstance(value, list) else [value])]
        if paths and all(path.name.lower().endswith(IMAGE_SUFFIXES) for path in paths):
            addresses[cleaned(key)] = list(map(str, paths))
    if tags and all(cleaned(tag) in addresses for tag in tags):
        return {tag: addresses[cleaned(tag)] for tag in sorted(tags)}
    # A tag need not be named as its field, and a second field may repeat the file's name.
    names = {cleaned(without_prefix(address_path(a[0]).stem)) for a in addresses.values()}
    return dict.fromkeys(tags or [""], next(iter(addresses.values()))) if len(names) == 1 else {}


def _class_of(results: Sequence[Result]) -> object:
    """A region's label or, if it was drawn with a tool that has no labels, its first choice."""
    labels = [result for result in results if result["type"].endswith("labels")]
    for result in labels or [r for r in results if r["type"] in ("choices", "taxonomy")]:
        if names := result["value"].get(result["type"]):
            return names[0][-1] if isinstance(names[0], list) else names[0]
    return None


def _corners(result: Result, place: str) -> Corners:
    value = result["value"]
    if "points" in value:
        return box_around([number(n, place) / 100 for xy in value["points"] for n in xy], place)
    x, y, width, height = (number(value[key], place) / 100 for key in ("x", "y", "width", "height"))
    aspect = 1.0
    if degrees := number(value.get("rotation") or 0, place):  # The angle is in pixel space.
        across, down = (number(result[f"original_{side}"], place) for side in ("width", "height"))
        aspect = max(1, across) / max(1, down)
    # A rectangle that was dragged past its own edge has a negative side.
    (x0, x1), (y0, y1) = sorted([x, x + width]), sorted([y, y + height])
    x0, y0, x1, y1 = turned((x0 * aspect, y0, x1 * aspect, y1), degrees, (x * aspect, y))
    return x0 / aspect, y0, x1 / aspect, y1
