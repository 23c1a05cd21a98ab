"""A score is each weight times the copies of its effect allele, however the two files write a variant."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write_bed

import gwas_mpi
from gwas_mpi.io.results.matching import AlleleMatcher
from gwas_mpi.io.tables.variants import Variants

COMPLEMENT = str.maketrans("ACGT", "TGCA")
N_SAMPLES = 40


def variants(lines):
    """Each line is a position, an ID, ALT or the effect allele, and the other allele."""
    position, *texts = zip(*map(str.split, lines), strict=True)
    chromosome, rsid, alt, ref = (pa.array(text, pa.large_string()) for text in (["1"] * len(lines), *texts))
    return Variants(chromosome, pa.array(map(int, position)), rsid, alt, ref)


def copies(rows, records, dosages):
    """The copies of each row's effect allele [n_rows, n_samples], and the match."""
    match = AlleleMatcher(variants(records), lambda places: np.isnan(dosages[places]).sum(1))(variants(rows))
    counted = np.zeros((len(rows), dosages.shape[1])) + match.offset[:, None]
    np.add.at(counted, match.row, match.sign[:, None] * dosages[match.place])
    return counted, match


def calls(n_variants):
    return np.random.default_rng(0).integers(3, size=(n_variants, N_SAMPLES))


def snps(alleles):
    return [f"{1000 + j} snp{j} {pair}" for j, pair in enumerate(alleles)]


SAME, REVERSED, MIXED = ["A G"] * 20, ["G A"] * 20, ["A G", "G A"] * 10


@pytest.mark.parametrize(
    ("rows", "records", "others", "expected"),
    [
        (["5 ins TG T", "5 del T TG"], ["5 del T TG"], SAME, [None, "alt0"]),
        (["5 ins T TG", "5 del T TG"], ["5 del T TG"], SAME, [None, "alt0"]),
        (["5 ins TG T"], ["5 del T TG"], SAME, [None]),
        (["5 ins TG T"], ["5 del T TG"], ["G A"], [None]),
        (["5 . G -"], ["5 . - G"], SAME, [None]),
        (["5 1:5 TG T"], ["5 1:5 T TG"], SAME, [None]),
        (["5 rs TG T", "5 rs T TG"], ["5 rs T TG"], SAME, [None, "alt0"]),
        (["5 . TG T", "5 . T TG"], ["5 . T TG", "5 . TG T"], SAME, ["alt1", "alt0"]),
        (["5 rs TG T"], ["5 rs T TG", "5 rs TG T"], REVERSED, ["ref0"]),
        (["5 rs TG T"], ["5 rs T TG", "5 rs TG T"], MIXED, [None]),
        (["5 ins T TG"], ["5 del T TG", "5 ins TG T"], SAME, ["ref1"]),
        (["9 del TG T"], ["5 del T TG"], MIXED, ["ref0"]),
        (["5 new T TG"], ["5 del T TG"], SAME, ["alt0"]),
        (["5 new T TG"], ["5 del T TG"], MIXED, [None]),
        (["5 new T TG"], ["5 del T TG"], REVERSED, [None]),
        (["5 v A G", "5 v A G"], ["5 v A G", "5 v A G"], SAME, ["alt0", "alt1"]),
        (["5 v A G", "5 v A G"], ["5 v A G"], SAME, ["alt0", "alt0"]),
        (["5 new G A"], ["5 v A G", "5 w A G"], SAME, ["ref0"]),
        (["5 w A G"], ["5 v A G", "5 w T C"], SAME, ["alt1"]),
        (["6 v A G"], ["5 v A G", "6 v A G"], SAME, ["alt1"]),
        (["5 v A T"], ["5 v A T"], [], ["alt0"]),
        (["5 v A T"], ["5 v A T"], ["T C"] * 3, ["ref0"]),
        (["5 v G C"], ["5 v C G"], ["T C"] * 3, ["alt0"]),
        (["5 v A T"], ["5 v A T"], ["A G"] * 199 + ["T C"], ["alt0"]),
        (["5 v A T"], ["5 v A T"], ["A G"] * 9 + ["T C"], [None]),
    ],
)
def test_which_record_a_weight_goes_to(rows, records, others, expected):
    dosages = calls(len(records) + len(others))
    counted, match = copies(rows + snps(others), records + snps(["A G"] * len(others)), dosages)
    truth = {None: np.zeros(N_SAMPLES)}
    for j in range(len(records)):
        truth |= {f"alt{j}": dosages[j], f"ref{j}": 2 - dosages[j]}
    np.testing.assert_array_equal(counted[: len(rows)], [truth[name] for name in expected])
    assert match.n_unknown_strand + match.n_unknown_indels == expected.count(None)


def test_an_id_at_two_other_sites_matches_neither():
    assert not copies(["7 v A G"], ["5 v A G", "6 v A G"], calls(2))[1].found.any()


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.sampled_from(["same", "opposite", "mixed"]), st.booleans(), st.booleans())
def test_the_effect_allele_is_counted_as_in_the_haplotypes(seed, strand, has_ids, ref_may_be_first):
    rng = np.random.default_rng(seed)
    # These two show the strand, and that the order of alleles is mixed.
    records = snps(["A G", "A G"])
    rows = snps({"same": ["A G", "G A"], "opposite": ["T C", "C T"], "mixed": ["A G", "C T"]}[strand])
    dosages = list(calls(2))
    truth = [dosages[0], 2 - dosages[1]]
    for site in range(1, 9):
        alleles = rng.permutation(list("ACGT"))[: rng.integers(2, 5)]
        haplotypes = rng.choice(alleles, (2, N_SAMPLES))
        ref = alleles[0]
        for alt in alleles[1:]:
            name = f"{site} rs{site}{alt}" if has_ids else f"{site} ."
            for _ in range(rng.integers(1, 3)):
                is_ref_first = ref_may_be_first and rng.random() < 0.5
                records.append(f"{name} {ref} {alt}" if is_ref_first else f"{name} {alt} {ref}")
                dosages.append(2 - (haplotypes == alt).sum(0) if is_ref_first else (haplotypes == alt).sum(0))
            for _ in range(rng.integers(3)):
                effect, other = rng.permutation([alt, ref])
                is_flipped = strand == "opposite" or (strand == "mixed" and rng.random() < 0.5)
                rows.append(f"{name} " + f"{effect} {other}".translate(COMPLEMENT if is_flipped else {}))
                is_left_out = strand == "mixed" and effect == other.translate(COMPLEMENT)
                truth.append((haplotypes == effect).sum(0) * (not is_left_out))
    order = rng.permutation(len(records))
    counted, _ = copies(rows, [records[j] for j in order], np.array(dosages)[order])
    np.testing.assert_array_equal(counted, truth)


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(
            st.integers(1, 3), st.sampled_from([".", "a", "b", "1:1"]), st.permutations(["A", "T", "G", "TG", "TGG"])
        ),
        min_size=1,
        max_size=20,
    )
)
def test_a_cohorts_own_weights_each_count_their_own_record(drawn):
    records = [f"{position} {name} {alleles[0]} {alleles[1]}" for position, name, alleles in drawn]
    dosages = calls(len(records))
    np.testing.assert_array_equal(copies(records, records, dosages)[0], dosages)


def test_a_single_weight_goes_to_the_best_called_duplicate():
    dosages = calls(6).astype(float)
    dosages[[0, 1, 4, 5], :5] = np.nan
    rows = ["6 w C T", "5 v A G", "7 x A G"]
    records = ["5 v A G", "5 v A G", "5 v A G", "6 w T C", "6 w T C", "7 x A G"]
    np.testing.assert_array_equal(copies(rows, records, dosages)[0], [2 - dosages[3], dosages[2], dosages[5]])


def test_score_sums_a_split_site_and_reports_what_it_left_out(tmp_path):
    haplotypes = np.random.default_rng(0).choice(["A", "G", "AT"], (2, N_SAMPLES))
    dosages = np.vstack([(haplotypes == "G").sum(0), (haplotypes == "AT").sum(0), calls(4)]).astype(float)
    dosages[2, :10] = np.nan
    records = ["5 g G A", "5 t AT A", "6 flipped A G", "6 flipped A G", "7 at A T", "8 del T TG"]
    rows = ["5 g A G", "6 flipped T C", "7 at A T", "8 ins TG T"]
    geno = write_bed(tmp_path / "g", dosages, [1] * len(records))
    (tmp_path / "g.bim").write_text("".join("1 {1} 0 {0} {2} {3}\n".format(*line.split()) for line in records))
    header = "chromosome base_pair_location rsid effect_allele other_allele beta\n"
    lines = "".join(f"1 {row} {j + 1}\n" for j, row in enumerate(rows))
    (tmp_path / "w.tsv").write_text((header + lines).replace(" ", "\t"))
    result = gwas_mpi.score(pgs=tmp_path / "w.tsv", geno=geno, out=tmp_path / "out", device="cpu", quiet=True)
    np.testing.assert_allclose(result.scores["w.tsv"], (haplotypes == "A").sum(0) + 2 * dosages[3], atol=1e-5)
    (log,) = (tmp_path / "out").glob("*.log")
    for left_out in ("A/T and C/G variants left out", "indels left out"):
        assert f"1 {left_out}" in log.read_text()
        assert left_out in (tmp_path / "out/run.json").read_text()
