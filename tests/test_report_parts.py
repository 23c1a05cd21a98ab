"""The report's reader, statistics and marks, against plain references."""

import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import codes_of, read_table

from gwas_mpi.backend.layout import pack
from gwas_mpi.core.families import BINOMIAL
from gwas_mpi.core.null_model import LocoOffset
from gwas_mpi.core.traits import Trait
from gwas_mpi.io.results import reading, writing
from gwas_mpi.reporting import words
from gwas_mpi.reporting.axes import Axes, padded, ticks
from gwas_mpi.reporting.chapter import Chapter
from gwas_mpi.reporting.diagnosis import HowTested, of_chapter
from gwas_mpi.reporting.drawing import Drawing
from gwas_mpi.reporting.regions import genotype_means
from gwas_mpi.reporting.statistics import Quantiles, effective_gain, null_band
from gwas_mpi.reporting.track_files import read_track

P = "neg_log_10_p_value"


def test_a_table_read_in_many_runs_is_whole(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_BYTES", 3000)
    text, path = gzip.decompress(small_run.tables["Y1"].read_bytes()), tmp_path / "Y1.assoc.tsv.gz"
    blocks = (writing.compress(text[at : at + 1999]) for at in range(0, len(text), 1999))
    path.write_bytes(b"".join(blocks) + writing.END_OF_FILE)
    (track, _), table = read_track([path], P, {}, lambda run: run[P].to_numpy() > 3), read_table(path)
    known = ~np.isnan(table[P])
    np.testing.assert_allclose(track.value, table[P][known], rtol=1e-6)
    np.testing.assert_array_equal(track.position(slice(None)), table["base_pair_location"][known])
    assert track.details["rsid"].to_pylist() == table["rsid"][known][track.described].tolist()
    assert set(np.flatnonzero(track.value > 3)) <= set(track.described)


@given(st.integers(0, 1000), st.integers(1, 3000))
def test_a_cloud_covers_every_dot_and_little_else(seed, n):
    x, y = np.random.default_rng(seed).random((2, n)) ** 3
    axes = Axes(drawing := Drawing("", 60, 50), (5, 5, 55, 45), (0, 1), (0, 1))
    axes.cloud([(x, y)], "black")
    drawn = {(a, row) for (a, low), (_, high) in drawing.marks[0].lines.astype(int) for row in range(low, high + 1)}
    dots = set(zip(np.rint(5 + 50 * x), np.rint(45 - 40 * y), strict=True))
    assert dots <= drawn
    assert all({(a, row - 1), (a, row + 1)} <= dots for a, row in drawn - dots)


@given(st.floats(-1e9, 1e9), st.floats(0, 1e9))
def test_ticks_lie_inside_their_axis(low, width):
    limits = padded([low, low + width])
    marked = ticks(*limits)
    assert 2 <= len(marked) <= 7
    slack = 1e-5 * (limits[1] - limits[0])
    assert all(limits[0] - slack <= value <= limits[1] + slack for value, _ in marked)


def test_p_values_are_written_at_any_size():
    written = [
        words.p_value(value).replace("\N{MULTIPLICATION SIGN}", "x") for value in (0, 2, 7.30103, 8.0001, 1234.5)
    ]
    assert written == ["1", "0.01", "5 x 10⁻⁸", "1 x 10⁻⁸", "3.2 x 10⁻¹²³⁵"]


def test_the_null_band_is_that_of_order_statistics():
    _, low, high = null_band(5000)
    rank = np.geomspace(1, 5000, 60)
    exact = [-np.log10(stats.beta.ppf(q, rank, 5001 - rank)) for q in (0.975, 0.025)]
    np.testing.assert_allclose(low, exact[0], atol=0.02)
    np.testing.assert_allclose(high, exact[1], rtol=0.06, atol=0.02)


def test_means_by_genotype_hide_small_groups():
    rng = np.random.default_rng(0)
    calls, values = rng.choice([0, 1, np.nan], 301), rng.standard_normal(301)
    calls[:4], values[10:20] = 2, np.nan
    count, mean, error = genotype_means(pack(codes_of(calls[None]))[0], values)
    ones = values[(calls == 1) & ~np.isnan(values)]
    assert (count[1], mean[1], error[1]) == pytest.approx((len(ones), ones.mean(), stats.sem(ones)))
    assert count[2] == 4
    assert np.isnan(mean[2])


def test_a_binary_trait_gains_what_its_score_tests_gain():
    rng, n = np.random.default_rng(1), 400_000
    prediction, variant = 1.5 * rng.standard_normal(n), rng.standard_normal(n)
    risk = 1 / (1 + np.exp(1 - prediction))
    status = (rng.random(n) < 1 / (1 + np.exp(1 - prediction - 0.2 * variant))).astype(float)
    with_it, without = ((variant @ (status - p)) ** 2 / np.mean(p * (1 - p)) for p in (risk, status.mean()))
    gain = effective_gain(Trait("Y", status, BINOMIAL), np.zeros((0, n)), [LocoOffset(prediction)])
    assert 1 + gain == pytest.approx(with_it / without, rel=0.06)


@pytest.mark.parametrize(
    ("common", "rare", "h2", "expected"),
    [
        (1, 1, 0.3, []),
        (1.3, 1.1, 0.3, [("need not mean confounding", False)]),
        (1.3, 1.3, 0.0, [("look inflated", True)]),
        (4, 3.5, 0.3, [("look inflated", True)]),
        (0.8, 0.8, 0.3, [("look deflated", False)]),
        (1, 1.7, 0.3, [("need not", False), ("Rare variants", True)]),
    ],
)
def test_diagnoses(common, rare, h2, expected):
    rng = np.random.default_rng(2)
    values = [-np.log10(stats.chi2.sf(scale * rng.chisquare(1, 50_000), 1)) for scale in (common, rare)]
    chapter = Chapter("Y", {"h2": h2, "h2_standard_error": 0.02, "held_out_r2": h2 / 3})
    chapter.quantiles = Quantiles.of("", np.concatenate(values))
    chapter.classes = {4: Quantiles.of("", values[0]), 0: Quantiles.of("", values[1])}
    notes = list(of_chapter(chapter, HowTested()))
    assert [note.warns for note in notes] == [warns for _, warns in expected]
    assert all(words in note.heading for note, (words, _) in zip(notes, expected, strict=True))
