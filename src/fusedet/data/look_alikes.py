"""Finding, by their names, the classes that an augmentation can turn into each other."""

import re
from collections import defaultdict
from collections.abc import Sequence

_SIDES = (
    "l r left right east west cw ccw clockwise anticlockwise counterclockwise links rechts "
    "gauche droite izquierda derecha esquerda direita sinistra destra 左 右"
)
_ENDS = "up down upward downward upper lower top bottom north south oben unten haut bas 上 下"
_HUES = (
    "red orange amber yellow green cyan blue purple violet pink ripe unripe rot gelb grün blau "
    "rouge jaune vert bleu rojo amarillo verde azul 红 赤 黄 绿 緑 蓝 青"
)
_TELLING_WORDS = {"flip": _SIDES.split(), "vertical_flip": _ENDS.split(), "hue": _HUES.split()}
# A word ends where the case rises, and each Chinese character is one.
_WORD = re.compile(r"[\u4e00-\u9fff]|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z\u4e00-\u9fff]+|\d+")


def look_alikes(classes: Sequence[str]) -> dict[str, list[list[str]]]:
    """The groups of classes that differ only in what a key of `data.augment` changes, by key."""
    found = {}
    for key, telling in _TELLING_WORDS.items():
        groups = defaultdict(list)
        for name in classes:
            words = [word.casefold() for word in _WORD.findall(name)]
            if (rest := tuple(word for word in words if word not in telling)) != tuple(words):
                groups[rest].append(name)
        # Among the letters of an alphabet, L and R are no sides.
        if alike := [g for g in groups.values() if len(g) > 1 and not _are_letters(g, classes)]:
            found[key] = alike
    return found


def _are_letters(group: Sequence[str], classes: Sequence[str]) -> bool:
    letters = {name for name in classes if len(name) == 1 and name.isascii()}
    return letters > set(group)
