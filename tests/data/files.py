"""Writing small data sets. Every image is 100 wide and 50 high unless a test says otherwise."""

import itertools
import json
import zlib

import numpy as np
from PIL import Image

CAT, DOG = ("cat", (10, 5, 30, 25)), ("dog", (50, 10, 90, 40))
NAMES = ["cat", "dog"]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def image(path, size=(100, 50), colour=None):
    """Of one colour, or else unlike any image of another name or folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    below_the_test = itertools.takewhile(lambda part: part[:5] != "test_", path.parts[::-1])
    rng = np.random.default_rng(zlib.crc32(ascii([path.name, *below_the_test]).encode()))
    pattern = Image.fromarray(rng.integers(64, 192, (12, 12), dtype=np.uint8)).convert("RGB")
    (pattern.resize(size) if colour is None else Image.new("RGB", size, colour)).save(path)
    return path


def voc_xml(objects, size=(100, 50), extra=""):
    tags = ("xmin", "ymin", "xmax", "ymax")
    parts = [f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"]
    for name, box in objects:
        corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, box, strict=True))
        parts.append(f"<object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object>")
    return "<annotation>\n" + "\n".join(parts) + "\n</annotation>"


def yolo_text(objects):
    rows = [
        (NAMES.index(name), (x0 + x1) / 200, (y0 + y1) / 100, (x1 - x0) / 100, (y1 - y0) / 50)
        for name, (x0, y0, x1, y1) in objects
    ]
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def coco_json(images, ids=None):
    """`images` maps file names to objects."""
    ids = ids or {"cat": 1, "dog": 2}
    document = {"images": [], "annotations": []}
    document["categories"] = [{"id": key, "name": name} for name, key in ids.items()]
    for image_id, (file_name, objects) in enumerate(images.items(), start=40):
        document["images"].append(
            {"id": image_id, "file_name": file_name, "width": 100, "height": 50}
        )
        document["annotations"] += [
            {"image_id": image_id, "category_id": ids[name], "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for name, (x0, y0, x1, y1) in objects
        ]
    return json.dumps(document)


def understood(data):
    """{split: {stem: objects}}, in the form that the writers above take."""
    return {
        split: {
            record.path.stem: [
                (data.classes[label], tuple(round(value, 3) for value in box))
                for label, box in zip(record.truth.labels, record.truth.boxes.tolist(), strict=True)
            ]
            for record in records
        }
        for split, records in data.splits.items()
    }


def labelme_json(objects, **more):
    shapes = [
        {"label": name, "points": [box[:2], box[2:]], "shape_type": "rectangle"}
        for name, box in objects
    ]
    return json.dumps({"shapes": shapes} | more)


def csv_text(images):
    rows = [
        ",".join(map(str, [file_name, 100, 50, name, *box]))
        for file_name, objects in images.items()
        for name, box in objects
    ]
    return "\n".join(["filename,width,height,class,xmin,ymin,xmax,ymax", *rows]) + "\n"


def cvat_xml(images):
    box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    elements = [
        f'<image name="{file_name}">{"".join(box.format(n, *b) for n, b in objects)}</image>'
        for file_name, objects in images.items()
    ]
    return f"<annotations>{''.join(elements)}</annotations>"


def label_studio_result(name, box, **more):
    x0, y0, x1, y1 = box
    value = {"x": x0, "y": 2 * y0, "width": x1 - x0, "height": 2 * (y1 - y0)}
    labels = {"rectanglelabels": [name] if name else []}
    return {"type": "rectanglelabels", "value": value | labels} | more


def label_studio_json(*tasks):
    """Each task is its fields and its results."""
    return json.dumps([{"data": d, "annotations": [{"result": results}]} for d, results in tasks])


FORMATS = ["coco", "voc", "yolo", "cvat", "label_studio", "labelme", "csv"]


def write_labels(folder, format, images):
    """Label `images`, which maps file names to objects, in any format. It writes no image."""
    if format == "yolo":
        write(folder / "classes.txt", "\n".join(NAMES))
    single = {
        "voc": (voc_xml, "xml"),
        "yolo": (yolo_text, "txt"),
        "labelme": (labelme_json, "json"),
    }
    if format in single:
        text_of, suffix = single[format]
        for name, objects in images.items():
            write(folder / f"{name.rpartition('.')[0]}.{suffix}", text_of(objects))
    elif format == "label_studio":
        tasks = [({"image": n}, [label_studio_result(*o) for o in images[n]]) for n in images]
        write(folder / "project.json", label_studio_json(*tasks))
    elif format == "coco":
        document = json.loads(coco_json(images, {"cat": 1, "dog": 2, "": None}))
        del document["categories"][-1]
        write(folder / "labels.json", json.dumps(document))
    else:
        text_of, name = (csv_text, "labels.csv") if format == "csv" else (cvat_xml, "labels.xml")
        write(folder / name, text_of(images))
