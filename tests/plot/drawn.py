"""Reading a figure back, and results built by hand, which need no compiling."""

import dataclasses

import numpy as np

from jaxsample._core.report.problems import doubtful


def notes(ax):
    return "\n".join(text.get_text() for text in ax.texts)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def markers(ax, index=0):
    return np.asarray(ax.collections[index].get_offsets())


def bars(ax):
    """A histogram's edges, and each bar's area."""
    heights, edges, _ = ax.patches[0].get_data()
    return edges, heights * np.diff(edges)


def built(kind, ok=True, **fields):
    blank = dict.fromkeys(field.name for field in dataclasses.fields(kind) if field.init)
    return kind(**blank | {"checks": (doubtful(~np.asarray(ok), "Doubtful."),)} | fields)
