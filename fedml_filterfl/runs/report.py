"""``report.html``: one page that needs no other file and no network."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from safetensors.numpy import load_file

from fedml_filterfl.runs import figures
from fedml_filterfl.runs.folder import RunFolder
from fedml_filterfl.runs.progress import percent

MAX_PICTURES = 30


def render_page(template: str, **values: Any) -> str:
    """Fill one of the page templates. Every value is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedml_filterfl", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["percent"] = percent
    return environment.get_template(template).render(values)


def render_report(folder: RunFolder, summary: Mapping[str, Any]) -> str:
    """Return the page of a run, from the files in its folder."""
    decisions, tested = folder.table("decisions"), summary["ma"] is not None
    return render_page(
        "runs/report.html",
        summary=summary,
        settings=folder.settings(),
        config=(folder.path / "config.yaml").read_text(encoding="utf-8"),
        curves=_figure_uri(figures.curves(folder.table("metrics"))) if tested else None,
        scores=_figure_uri(figures.scores(decisions)) if decisions["score"].count() else None,
        reasons=decisions["reason"][decisions["excluded"] == 1].value_counts().to_dict(),
        pictures=_pictures(folder),
    )


def _figure_uri(figure: Figure) -> str:
    """Return a figure as the ``src`` of an image."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None})
    return data_uri("image/svg+xml", svg)


def _pictures(folder: RunFolder) -> dict[str, list[tuple[int, str]]]:
    path = folder.path / "pictures.safetensors"
    arrays = load_file(path) if path.exists() else {}
    return {
        title: [
            (int(label), _image_uri(image))
            for label, image in zip(
                arrays[f"{title}/classes"], arrays[f"{title}/images"][:MAX_PICTURES], strict=False
            )
        ]
        for title in sorted({name.rpartition("/")[0] for name in arrays})
    }


def as_image(image: np.ndarray) -> Image.Image:
    """Convert pixels in [0, 1], shaped (C, H, W). Without three channels, show the first."""
    pixels = (np.nan_to_num(image).clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels[0])


def _image_uri(image: np.ndarray) -> str:
    png = io.BytesIO()
    as_image(image).save(png, "PNG")
    return data_uri("image/png", png)


def data_uri(media_type: str, content: io.BytesIO) -> str:
    """Return a file's content as an address, so that the page holds it."""
    return f"data:{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"
