"""Which spellings are one category."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from pontryagin.data.cells import PLAIN_NUMBER, folded, spaced

MISSING_CODE, UNSEEN_CODE = -1, -2
_TRUTHS = {"true": "1", "yes": "1", "1": "1", "false": "0", "no": "0", "0": "0"}
_LEAST_COMMON, _COMMON_SHARE = 3, 0.1


def _key_for(categories: Iterable[str]) -> Callable[[str], str]:
    """How to compare values with these categories: if all are truth values, any spelling of one will do."""
    if all(folded(category) in _TRUTHS for category in categories):
        return lambda text: _TRUTHS.get(folded(text), text)
    return folded


def category_codes(texts: pd.Series, categories: list[str]) -> np.ndarray:
    """Each cell's place among `categories`. Letter case counts only between categories that differ in nothing else."""
    codes, distinct = texts.factorize()
    key = _key_for(categories)
    sharing = Counter(map(key, categories))

    def identity(text: str) -> tuple[str, str]:
        return key(text), spaced(text) if sharing[key(text)] > 1 else ""

    places = {identity(category): place for place, category in enumerate(categories)}
    return np.array([*(places.get(identity(text), UNSEEN_CODE) for text in distinct), MISSING_CODE])[codes]


def _case_matters(spellings: Counter[str]) -> bool:
    """It does if several spellings are common, unless they are a word as people type it: oslo, Oslo and OSLO."""
    least = max(_LEAST_COMMON, _COMMON_SHARE * max(spellings.values()))
    common = [text for text, count in spellings.items() if count >= least]
    words = [word for text in common for word in re.findall(r"[^\W\d_]+", text)]
    typed = any(len(word) > 2 for word in words) and all(w.islower() or w.isupper() or w.istitle() for w in words)
    return len(common) > 1 and not typed


def count_categories(texts: pd.Series) -> dict[str, int]:
    """Each category in its commonest spelling, with its count, the commonest first."""
    key = _key_for(texts.dropna().unique())
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    for text, count in texts.value_counts().items():
        groups[key(text)][text] = int(count)
    counts: Counter[str] = Counter()
    for group in groups.values():
        apart = key is folded and len(group) > 1 and _case_matters(_by_case(group))
        counts.update(_by_case(group) if apart else {next(iter(group)): sum(group.values())})
    return dict(sorted(counts.items(), key=lambda item: (-item[1], folded(item[0]))))


def _by_case(spellings: dict[str, int]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for text, count in spellings.items():
        counts[spaced(text)] += count
    return counts


def in_natural_order(labels: Iterable[str]) -> list[str]:
    """Numbers by value, also within text: 2 before 10, and `type 2` before `type 10`."""

    def key(label: str) -> tuple[list[str | float], str]:
        if re.fullmatch(PLAIN_NUMBER, label):
            return ["", float(label)], label
        return [float(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", folded(label)))], label

    return sorted(labels, key=key)
