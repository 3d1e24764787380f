"""Reading configs and overrides into one flat mapping, and writing YAML."""

import io
import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, YAMLError

from fedml_filterfl.core.errors import InputError, unknown_name

MAX_BYTES = 1 << 20
MAX_EXPANDED = 2 * MAX_BYTES
"""Values and characters, once every alias and merge key is written out."""
LOCK, IDENTITY, EXTENSION = ".lock", "identity.json", "extension"
EARLIER_DEFAULTS: dict[str, Any] = {"partition_top_up": "any_class"}
"""What a run had that stored no value for these keys, as it is older than they are."""
RETIRED_KEYS = frozenset(
    f"filterfl_{name}"
    for name in (
        *("damp_blocs", "grid", "least_share", "memory", "mirror", "quantile"),
        *("sharpen_classes", "strikes", "take_back", "threshold"),
    )
)
"""Settings that the run folders of earlier releases hold, and this one does not have."""


def presets(subfolder: str = "") -> dict[str, Path]:
    """Return the configs that ship with the package, or with ``studies`` those, by name."""
    folder = Path(str(files("fedml_filterfl.configs")), subfolder)
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def locate(config: str | Path) -> Path:
    """Find a config given as a file, a run folder or a preset's name."""
    path = Path(config).expanduser()
    name = str(config).lower().removesuffix(".yaml")
    for candidate in (path, presets().get(name), path / "config.yaml"):
        if candidate is not None and candidate.is_file():
            return candidate
    raise InputError(
        f"there is no file {path}, and it is an {unknown_name('preset', name, presets())}"
    )


def read_yaml(path: Path) -> dict[Any, Any]:
    """Read a YAML mapping. YAML 1.2 makes ``1e-3`` a number and a repeated key an error."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the {MAX_BYTES >> 20} MiB that a config may have")
        document = _load(path.read_bytes())
    except (OSError, YAMLError, RecursionError, ValueError) as error:
        hint = "\nYAML indents with spaces, not tabs." if "'\\t'" in str(error) else ""
        raise InputError(f"cannot read {path}: {error}{hint}") from error
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no settings: expected sections such as 'train_args:'")
    return document


def _load(text: str | bytes) -> Any:
    yaml, sizes = YAML(typ="safe", pure=True), dict[int, float]()

    def size(node: Any) -> float:
        if id(node) not in sizes:
            sizes[id(node)] = math.inf  # for one that holds itself
            if isinstance(node, ScalarNode):
                sizes[id(node)] = 1 + len(node.value)
            else:
                parts = (
                    chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value
                )
                sizes[id(node)] = 1 + sum(map(size, parts))
        return sizes[id(node)]

    if (root := yaml.compose(text)) is None:
        return None
    if size(root) > MAX_EXPANDED:
        raise ValueError(f"its aliases expand to more than the limit of {MAX_EXPANDED >> 20} MiB")
    return yaml.constructor.construct_document(root)


def dump_yaml(document: Mapping[str, Any]) -> str:
    """Return a mapping as YAML text, in its own order."""
    text = io.StringIO()
    yaml = YAML()
    yaml.width = 4096
    yaml.dump(dict(document), text)
    return text.getvalue()


def flatten(document: Mapping[Any, Any]) -> dict[str, Any]:
    """Merge a config's sections, as FedML does. A key may also stand outside any section."""
    values: dict[str, Any] = {}
    for name, content in document.items():
        if content is None and str(name).lower().endswith("_args"):
            continue
        for raw_key, value in (content if isinstance(content, dict) else {name: content}).items():
            key = str(raw_key).strip().lower()
            if values.setdefault(key, value) is not value and values[key] != value:
                raise InputError(f"{key} is set twice, to different values")
    return values


def holds_run(folder: Path) -> bool:
    """Tell whether a run has stored its config in ``folder``."""
    return (folder / "config.yaml").is_file() and (
        (folder / LOCK).exists() or (folder / "decisions.csv").exists()
    )


def read_settings(path: Path) -> dict[str, Any]:
    """Read a config by bare key. One that a run has stored is brought up to date.

    It also loses what had only followed from ``comm_round``, which an override may change.
    """
    values = flatten(read_yaml(path))
    if path.name != "config.yaml" or not holds_run(path.parent):
        return values
    dropped = set(RETIRED_KEYS)
    with suppress(OSError, ValueError, KeyError, TypeError):  # resuming says if it is damaged
        stored = json.loads(path.with_name(IDENTITY).read_bytes())
        dropped |= {key for key in stored["derived"] if values[key] == stored["settings"][key]}
    return EARLIER_DEFAULTS | {key: value for key, value in values.items() if key not in dropped}


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Read ``key=value`` words. Values stay text, for the key's type to convert, except lists."""
    values: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not (key and equals and text):
            raise InputError(f"'{override}' is no override: write key=value, as in comm_round=50")
        try:
            structured = text == "null" or (text[0], text[-1]) == ("[", "]")
            values[key.lower()] = _load(text) if structured else text
        except (YAMLError, RecursionError, ValueError) as error:
            raise InputError(f"cannot read the list in '{override}': {error}") from error
    return values


def apply_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Lay overrides over a config. Naming an attack or a defense also switches it on."""
    merged = dict(values)
    for kind in ("attack", "defense"):
        if f"{kind}_type" in overrides:
            merged[f"enable_{kind}"] = True
    return merged | dict(overrides)
