"""Leaves out what stands among a table's rows and is not data: titles, repeats of the header, totals and notes."""

import numpy as np
import pandas as pd

from pontryagin.data.cells import MISSING, NOT_A_NUMBER, folded, look_like_numbers
from pontryagin.data.layout import Expected, Header
from pontryagin.data.times import look_like_dates

_TOTAL = r"(?i)(grand |sub-? ?)?(totals?|sum|average|mean):?"
_NOTE = r"^[#*(©`]|:(?:\s|$)|(?:\S+\s+){3}\S"  # Marked as one, or a sentence
_SAMPLED_ROWS = 300


def data_rows(frame: pd.DataFrame, filled: pd.DataFrame, header: Header, known: Expected | None) -> np.ndarray:
    """A mask. `frame` holds all that is below the header, which may be several blocks under a repeat of it each."""
    counts = filled.sum(axis=1).to_numpy()
    kept = counts > 0
    repeats = _equal_to(frame, header.names or [])
    for row in (header.names or [], header.units or [], *header.titles):
        kept &= ~_equal_to(frame, row)
    if not kept.any():
        return kept
    lead = frame[next(column for column in frame if filled[column].any())]
    asides = np.zeros(len(frame), bool)
    rows = np.flatnonzero(kept)
    ends = np.unique(np.searchsorted(rows, [*np.flatnonzero(repeats), len(frame)])) - 1
    asides[rows] = _asides(lead.iloc[rows], counts[rows], ends, header, wide=frame.shape[1] > 1)
    if asides.any():
        categories = known.categories if known else set()
        familiar = lead[asides].isin(lead[kept & ~asides].unique()) | lead[asides].map(folded).isin(categories)
        kept[np.flatnonzero(asides)[~familiar.to_numpy()]] = False

    last = np.flatnonzero(kept)[-1]
    if kept.sum() > 6 and not lead.iloc[last] and _sums_columns(frame.iloc[last], frame[:last][kept[:last]]):
        kept[last] = False
    return kept


def _asides(lead: pd.Series, counts: np.ndarray, ends: np.ndarray, header: Header, wide: bool) -> np.ndarray:
    """Which rows at the `ends` of blocks are totals, notes or the next block's title, by their first cell and size."""
    alone = (counts == 1) & wide
    sample = lead[~alone].head(_SAMPLED_ROWS)
    holds_values = _are_values(sample[sample != ""]).mean() > 0.5
    free_of_notes = sample.str.contains(_NOTE).mean() < 0.1
    fuller_above = np.maximum.accumulate(np.where(alone, 0, np.arange(len(lead))))
    title_cells = max((sum(map(bool, title)) for title in header.titles), default=0)
    asides, height = np.zeros(len(lead), bool), 0
    while len(ends := ends[ends > 0]):  # Each pass looks one row further up in every block.
        cells = lead.iloc[ends]
        worded = (cells.ne("") & ~_are_values(cells)).to_numpy()
        is_total = cells.str.fullmatch(_TOTAL).to_numpy()
        below_total = lead.iloc[fuller_above[ends]].str.fullmatch(_TOTAL).to_numpy()
        # Where the first column holds text, a word alone in it is a row whose other cells are missing.
        is_note = alone[ends] & (holds_values | (free_of_notes & cells.str.contains(_NOTE).to_numpy()))
        is_title = (counts[ends] <= title_cells) & (height < len(header.titles)) & (ends < len(lead) - 1 - height)
        aside = worded & (is_total | below_total | is_note | is_title) & ~asides[ends]
        asides[ends[aside]] = True
        ends, height = ends[aside] - 1, height + 1
    return asides


def _equal_to(frame: pd.DataFrame, row: list[str]) -> np.ndarray:
    places = np.arange(len(frame))
    for column, cell in zip(frame, [*row, *[""] * frame.shape[1]], strict=False):
        # Files that were joined end to end each bring their byte order mark.
        places = places[frame[column].iloc[places].isin([cell, f"\ufeff{cell}", f"# {cell}"]).to_numpy()]
        if not len(places):
            break
    equal = np.zeros(len(frame), bool)
    equal[places] = any(row)
    return equal


def _are_values(cells: pd.Series) -> pd.Series:
    """Numbers, dates, and the markers that stand in for them."""
    markers = cells.str.lower().isin(MISSING) | cells.str.fullmatch(NOT_A_NUMBER)
    return look_like_numbers(cells) | look_like_dates(cells) | markers


def _sums_columns(row: pd.Series, above: pd.DataFrame) -> bool:
    totals = pd.to_numeric(row, errors="coerce").dropna().head(3)
    sums = [pd.to_numeric(above[column], errors="coerce").sum() for column in totals.index]
    return bool(totals.any()) and np.allclose(totals, sums, rtol=1e-4)
