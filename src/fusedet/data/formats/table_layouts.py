"""The label formats that are a table with a row for each box, described by their columns.

A row has a `filename` unless its file is named after the image, a `class`, and one of the `BOXES`.
It may have the image's `width` and `height`, a `split`, the flags `crowd` and `difficult`, and a
`score`, which is 0 for a region to ignore. A column called `_` is a number that is not used.
"""

from dataclasses import dataclass

CORNERS = ("xmin", "ymin", "xmax", "ymax")
CORNER_AND_SIZE = ("xmin", "ymin", "box_width", "box_height")
POLYGON = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
BOXES = (CORNERS, CORNER_AND_SIZE, POLYGON)


@dataclass(frozen=True)
class Layout:
    """One format's table.

    Args:
        name: The format's name, for messages.
        columns: Their order, where no header gives it.
        optional: How many of the last columns a row may lack.
        headings: Those by which a header is known to be this format's.
        fractions: Whether the boxes may be fractions of the image.
        classes: The name of each class's number, where the format fixes them.
        ignored: The classes that mark a region to ignore, in lower case.
        partial: Whether people commonly fetch only some of the images that it lists.
        other_folders: Those in which its text files hold no labels.
    """

    name: str
    columns: tuple[str, ...] = ()
    optional: int = 0
    headings: tuple[str, ...] = ()
    fractions: bool = False
    classes: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    partial: bool = False
    other_folders: tuple[str, ...] = ()


# A text file for each image.
DOTA = Layout("DOTA", (*POLYGON, "class", "difficult"), optional=1)
KITTI = Layout(
    "KITTI",
    ("class", *"___", *CORNERS, *"________"),
    optional=1,
    ignored=("dontcare",),
    other_folders=("calib", "planes"),
)
VISDRONE = Layout(
    "VisDrone",
    (*CORNER_AND_SIZE, "score", "class", *"__"),
    classes=(
        "ignored region", "pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle",
        "awning-tricycle", "bus", "motor", "others",
    ),
    ignored=("ignored region",),
)  # fmt: skip
PER_IMAGE = (DOTA, KITTI, VISDRONE)

# A CSV file with a header. The first whose headings it has applies.
WITH_HEADER = (
    Layout("Open Images", headings=("imageid", "labelname"), fractions=True, partial=True),
    Layout("CSV"),
)
# The headings that each column may have, as lower-case letters and digits, the likelier first.
HEADINGS = {
    "filename": "filename filepath imagepath imagename image path file imageid",
    "class": "class classname label labelname category name",
    "xmin": "xmin x1 left bboxx", "ymin": "ymin y1 top bboxy",
    "xmax": "xmax x2 right", "ymax": "ymax y2 bottom",
    "box_width": "bboxwidth boxwidth bboxw", "box_height": "bboxheight boxheight bboxh",
    "width": "width imagewidth", "height": "height imageheight", "split": "split subset set",
    "crowd": "iscrowd isgroupof",
}  # fmt: skip

# A CSV file without one.
KERAS_RETINANET = Layout("CSV", ("filename", *CORNERS, "class"))
WITHOUT_HEADER = (
    KERAS_RETINANET,
    Layout("CSV", ("filename", "class", *CORNERS)),
    Layout("CSV", ("filename", *CORNERS, "class", "width", "height")),  # SKU-110K
    Layout("CSV", ("filename", "width", "height", "class", *CORNERS)),  # TensorFlow
)

# A line of JSON for each image, whose objects have a `bbox` and one of these keys.
HUGGING_FACE = Layout("Hugging Face")
CLASS_KEYS = ("category", "categories", "label", "labels", "category_id", "class", "classes")
