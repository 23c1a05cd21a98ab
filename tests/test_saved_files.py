"""Tables and lists as Windows, Excel, R and PLINK save them."""

import csv
import gzip
import io
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gwas_mpi import GwasError
from gwas_mpi.io.tables import text
from gwas_mpi.io.tables.lists import read_sample_list, read_variant_list
from gwas_mpi.io.tables.relatives import kinship_files, read_kinship
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.options.common import Tables
from gwas_mpi.study.tables import read_study

N = 40
Y = np.random.default_rng(0).normal(170, 9, N).round(2)
ORDER = np.random.default_rng(1).permutation(N)
STYLES = {"named": [f"S{i + 1}" for i in range(N)], "biobank": [str(1000013 + 7 * i) for i in range(N)]}
NUMBERED = [str(i + 1) for i in range(N)]
ALL_STYLES = STYLES | {"numbered": NUMBERED}


def cohort(ids, fids=None):
    return Samples("cohort.fam", ids, fids or ["0"] * len(ids))


def saved(tmp_path, data, name="table.txt"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return tmp_path / name


def table(header, row, ids):
    rows = (row.format(id=ids[i], y=Y[i], comma=str(Y[i]).replace(".", ","), n=n + 1) for n, i in enumerate(ORDER))
    return "".join(f"{line}\n" for line in (*filter(None, [header]), *rows))


def read(path, ids, **options):
    return read_study(cohort(ids), Tables(pheno=path, **options))


SHAPES = {
    "write.table": ('"IID" "y"', '"{n}" "{id}" {y}'),
    "write.table, bare": ("IID\ty", "{n}\t{id}\t{y}"),
    "write.table, IDs as row names": ('"y"', '"{id}" {y}'),
    "write.table, IDs as row names, tabs": ('"y"\t"z"', '"{id}"\t{y}\t0.5'),
    "write.table, escaped quotes": ('"IID" "note" "y"', '"{id}" "5\'10\\" or \\"so\\"" {y}'),
    "write.csv, IDs as row names": ('"","y"', '"{id}",{y}'),
    "write.csv, row numbers": ('"","person_id","y"', '"{n}","{id}",{y}'),
    "write.csv2": ('"";"IID";"y"', '"{n}";"{id}";{comma}'),
    "pandas": (",y", "{id},{y}"),
    "pandas, float IDs": ("eid,y", "{id}.0,{y}"),
    "Excel, tabs with decimal commas": ("IID\ty", "{id}\t{comma}"),
    "Excel, quoted decimal commas": ("IID,y", '{id},"{comma}"'),
    "Excel, sep": ("sep=;\nsample_id;y;;", "{id};{comma};;"),
    "Excel, title and margins": ("Heights 2024,,,\n,,,\n,sample_id,y,", ",{id},{y},"),
    "Excel, a row without its margin": ("IID,y,,", "{id},{y}"),
    "PowerShell": ('#TYPE System.Object\n"person_id","y"', '"{id}","{y}"'),
    "a comma after each row": ("IID,y", "{id},{y},"),
    "a name that ends in ID": ("Sample ID\ty", "{id}\t{y}"),
    "a title that ends in ID": ("Heights by ID\nperson,y", "{id},{y}"),
    "a heading on two lines": ('IID,"Body\nmass",y', "{id},1.5,{y}"),
    "numbers for names": ("barcode,50,y", "{id},7,{y}"),
    "ID_1 and ID_2": ("ID_1 ID_2 y", "{n} {id} {y}"),
    "write.table of a .fam": ('"V1" "V2" "y"', '"{n}" "{id}" "{id}" {y}'),
    "Hail": ("s\ty", "{id}\t{y}"),
    "ukbconv": ("f.eid\ty", "{id}\t{y}"),
    "DNAnexus": ("y,participant.eid", "{y},{id}"),
    "a comment for a header": ("# made today\n#sample y", "{id} {y}"),
    "a title of two words": ("Our heights\n\nperson\ty\tz", "{id}\t{y}\t1.5"),
    "codes between semicolons": ("person_id,y,codes", "{id},{y},A01;B02"),
    "Idaho": ("person_id,state,y", "{id},ID,{y}"),
    "line breaks": ("IID,note,y", '{id},"one, two\n\nthree ""3""",{y}'),
    "line breaks at the end": ("IID\ty\tnote", '{id}\t{y}\t"one\ntwo"'),
    "other line separators": ("IID\tnote\ty", "{id}\ta\u2028b\x0bc\x85d\t{y}"),
    "the same between spaces": ("IID note y", "{id} a\u2028b {y}"),
    "inches": ("IID\tnote\ty", "{id}\t5'10\"\t{y}"),
    "unused twins": ("IID,a,a,y", "{id},1.5,2.5,{y}"),
}


@pytest.mark.parametrize("style", ALL_STYLES)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_clean_values(tmp_path, shape, style):
    ids = ALL_STYLES[style]
    content = table(*SHAPES[shape], ids)
    if style == "named":
        content = content.replace(".0,", ",") if "float" in shape else content
    for encoding, end in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")):
        path = saved(tmp_path, content.replace("\n", end).encode(encoding))
        np.testing.assert_array_equal(read(path, ids, traits="y").traits[0].values, Y)


@pytest.mark.parametrize("style", ALL_STYLES)
@pytest.mark.parametrize("row", ["{id} {y}", "0 {id} {y}", "{id}\t{id}\t{y}", "{id},{y}", "fam{n} {id} {y}"])
def test_plinks_files_need_no_header(tmp_path, row, style):
    ids = ALL_STYLES[style]
    content = table("", row, ids)
    (trait,) = read(saved(tmp_path, content), ids).traits
    assert trait.name == "PHENO1"
    np.testing.assert_array_equal(trait.values, Y)
    others = [name for name in ids if name != ids[ORDER[0]]]  # the first row is of someone who is not genotyped
    found = read(tmp_path / "table.txt", others, covar=saved(tmp_path, content, "pca.eigenvec"))
    assert (found.covariate_names, found.traits[0].observed.all()) == (["PC1"], True)


@settings(max_examples=60)
@given(
    notes=st.lists(st.text(' ab,;\t"\n#é\u2028', max_size=6), min_size=N, max_size=N),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    columns=st.permutations(["person_id", "note", "y"]),
    run_bytes=st.sampled_from([7, 2**20]),
)
def test_whatever_pythons_csv_writes_is_read(tmp_path, notes, delimiter, quoting, columns, run_bytes):
    out = io.StringIO()
    writer = csv.DictWriter(out, ["site", *columns, "z"], delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    ids = STYLES["named"]
    writer.writerows({"site": "a", "person_id": ids[i], "note": notes[i], "y": Y[i].item(), "z": 1} for i in ORDER)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_RUN_BYTES", run_bytes)
        found = read(saved(tmp_path, out.getvalue()), ids, traits="y")
    np.testing.assert_array_equal(found.traits[0].values, Y)


def test_windows_own_encoding_keeps_categories_apart(tmp_path):
    ids = STYLES["named"]
    rows = "".join(f"{name},{Y[i]},{('Zürich', 'Zörich')[i % 2]},1\n" for i, name in enumerate(ids))
    path = saved(tmp_path, f"IID,y,site,Größe\n{rows}".encode("cp1252"))
    assert read(path, ids, traits="y", covariates="site").covariates.tolist() == [[1, 0] * 20]
    with pytest.raises(GwasError, match=r"no column Größe; .* header is not UTF-8"):
        read(path, ids, traits="Größe")
    with pytest.raises(GwasError, match=r"has the ID Jörg, .* not UTF-8"):
        read(saved(tmp_path, "IID,y\nJörg,1\nAnn,2\n".encode("cp1252")), ["Jörg", "Ann"])


def test_a_stray_quotation_mark_swallows_no_rows(tmp_path):
    path = saved(tmp_path, 'IID\ty\tnote\nS1\t1\t"tall\nS2\t2\tx\nS3\t3\t5\'10"\nS4\t4\tx\n')
    with pytest.raises(GwasError, match="line 2: a quotation mark is opened but not closed"):
        read(path, STYLES["named"], traits="y")


@pytest.mark.parametrize("header", ["IID,y", "barcode,y"])
def test_decimal_commas_between_commas_are_not_further_columns(tmp_path, header):
    with pytest.raises(GwasError, match="line 2: 3 columns, but the header"):
        read(saved(tmp_path, table(header, "{id},{comma}", NUMBERED)), NUMBERED)


def test_other_formats_are_named(tmp_path):
    workbook = io.BytesIO()
    with zipfile.ZipFile(workbook, "w") as archive:
        archive.writestr("[Content_Types].xml", "")
    for data, message in ((workbook.getvalue(), r"Excel workbook \(.xlsx\)"), (gzip.compress(b"IID y"), "with gzip")):
        with pytest.raises(GwasError, match=message):
            read(saved(tmp_path, data), NUMBERED)


def test_ids_that_r_wrote_with_an_exponent_match(tmp_path):
    ids = ["99999", "100000", "1200000"]
    path = saved(tmp_path, "IID y\n1.2e+06 3\n1e+05 5\n99999 4\n")
    assert read(path, ids).traits[0].values.tolist() == [4, 5, 3]
    assert read_sample_list(saved(tmp_path, "1e+05\n"), cohort(ids)).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("ids", "written", "cause"),
    [
        (["0007", "1000"], ["7", "1000"], "0007, and .* has 7: leading zeros"),
        (["7", "1000"], ["0007", "1000"], "leading zeros"),
        (["123456789012", "1000"], ["1.23457E+11", "1000"], "Excel rounded"),
    ],
)
def test_ids_that_a_spreadsheet_changed_stop(tmp_path, ids, written, cause):
    with pytest.raises(GwasError, match=cause):
        read(saved(tmp_path, f"IID,y\n{written[0]},3\n{written[1]},4\n"), ids)
    with pytest.raises(GwasError, match=cause):
        read_sample_list(saved(tmp_path, written[0]), cohort(ids))


def test_two_columns_of_ids_need_a_choice(tmp_path):
    path = saved(tmp_path, table("id,sample_id,y", "{n},{id},{y}", NUMBERED))
    with pytest.raises(GwasError, match=r"id, sample_id all hold IDs .* --id-column"):
        read(path, NUMBERED)
    (trait,) = read(path, NUMBERED, id_column="sample_id").traits
    np.testing.assert_array_equal(trait.values, Y)
    with pytest.raises(GwasError, match=r"--id-column: .* has no column person"):
        read(saved(tmp_path, table("IID,y", "{id},{y}", NUMBERED)), NUMBERED, id_column="person")
    ids = STYLES["biobank"]
    (trait,) = read(saved(tmp_path, table("id,sample_id,y", "{n},{id},{y}", ids)), ids).traits
    np.testing.assert_array_equal(trait.values, Y)


def test_row_numbers_do_not_stand_in_for_ids_of_another_form(tmp_path):
    path = saved(tmp_path, table('"","person_id","y"', '"{n}","{id}",{y}', STYLES["named"]))
    with pytest.raises(GwasError, match="not in person_id, but in column 1"):
        read(path, NUMBERED)


def test_memory_does_not_grow_with_the_unused_cells(tmp_path):
    rest = ",0.1234" * 14_000
    names = "".join(f",field_number_{j}" for j in range(14_000))
    script = (
        "import sys, tracemalloc, pyarrow as pa\n"
        "from gwas_mpi.study.tables import Samples, Tables, read_study\n"
        "pa.array([]); tracemalloc.start()\n"
        "samples = Samples('fam', [f'S{i}' for i in range(1000)], None)\n"
        "for path in sys.argv[1:]:\n"
        "    (trait,) = read_study(samples, Tables(pheno=path, traits='y')).traits\n"
        "    print(trait.observed.sum(), tracemalloc.get_traced_memory()[1] + pa.default_memory_pool().max_memory())"
    )
    rows = [f"IID{names},y\n", *(f"S{i}{rest},{i}.5\n" for i in range(600))]
    short, long = (saved(tmp_path, "".join(rows[: n + 1]), f"{n}.csv") for n in (100, 600))
    done = subprocess.run([sys.executable, "-c", script, short, long], capture_output=True, text=True)
    n_short, short_peak, n_long, long_peak = map(int, done.stdout.split())
    assert (n_short, n_long) == (100, 600)
    assert long_peak - short_peak < 0.1 * (long.stat().st_size - short.stat().st_size)


LISTED = [2, 6, 16, 30]
LISTS = {
    "notes": ("# withdrawn by id", "{id} # since {n} May"),
    "notes, with no space": ("", "{id}# gone"),
    "reasons": ("", "{id} withdrew consent"),
    "reasons, CSV": ("", "{id},withdrew"),
    "a heading": ("person_id", "{id}"),
    "a title": ("Withdrawn in 2024\n", "{id}"),
    "#IID SEX": ("#IID\tSEX", "{id}\t2"),
    "IID reason": ("IID reason", "{id} withdrew consent"),
    "reason IID": ("reason,IID", '"moved, then withdrew",{id}'),
    "IID FID": ("IID FID", "{id} {n}"),
    "FID IID": ("#FID IID", "{n} {id}"),
    "a .fam": ("", "0 {id} 0 0 1 -9"),
    "other FIDs": ("", "{n} {id}"),
    "doubled": ("", "{id}\t{id}"),
    "write.table": ('"x"', '"{n}" "{id}"'),
    "write.table, bare": ("x", "{n} {id}"),
    "write.table of a .fam": ('"V1" "V2"', '"{n}" 0 "{id}"'),
    "write.table, named": ('"FID" "IID"', '"{n}" 0 "{id}"'),
    "write.csv": ('"","x"', '"{n}","{id}"'),
    "write.csv, named": ('"","eid","age"', '"{n}","{id}",{n}'),
    "pandas": (",0", "{n},{id}"),
    "Excel": ("sample_id;Grund;;", "{id};Widerruf;;"),
    "Excel's margin": ("", "{id},,"),
    "age": ("person_id,age", "{id},3{n}"),
}


@pytest.mark.parametrize("style", ALL_STYLES)
@pytest.mark.parametrize("form", [*LISTS, ",", ", ", " ", ";", "wrapped", "mixed"])
def test_each_list_names_the_same_samples(tmp_path, form, style):
    ids = ALL_STYLES[style]
    names = [ids[i] for i in LISTED]
    if form in LISTS:
        header, row = LISTS[form]
        content = "\n".join([header, *(row.format(id=name, n=n + 1) for n, name in enumerate(names)), "", ""])
    else:
        templates = {"wrapped": "{}, {}, {},\n{}\n", "mixed": "{}\n0 {}\n{} # why\n{} moved\n"}
        content = templates.get(form, form.join(["{}"] * 4)).format(*names)
    for data in (content.encode(), content.replace("\n", "\r\n").encode("utf-16")):
        assert np.flatnonzero(read_sample_list(saved(tmp_path, data), cohort(ids))).tolist() == LISTED


@pytest.mark.parametrize("content", ["", "FID IID\n", "#FID\tIID\n", "person_id\n", "S900\nS901\n", "IID\nS900\n"])
def test_a_list_may_name_nobody(tmp_path, content):
    assert not read_sample_list(saved(tmp_path, content), cohort(STYLES["named"])).any()


@pytest.mark.parametrize("content", ["1000013\n", "IID\nsample_1\nsample_2\n", "ann\nbob\n"])
def test_a_list_of_another_form_stops(tmp_path, content):
    with pytest.raises(GwasError, match="no sample IDs in common"):
        read_sample_list(saved(tmp_path, content), cohort(STYLES["named"]))


def test_short_lists_of_numbered_samples(tmp_path):
    samples = cohort(NUMBERED, [str(i // 2 + 1) for i in range(N)])
    for content, listed in (("3 5 0 0 1 -9", [5]), ("1,2,3", [1, 2, 3]), ("1 2", [2]), ("IID\n5,7,9", [5, 7, 9])):
        assert (np.flatnonzero(read_sample_list(saved(tmp_path, content), samples)) + 1).tolist() == listed
    with pytest.raises(GwasError, match="both columns hold IDs"):
        read_sample_list(saved(tmp_path, "5,7\n9,11\n"), samples)


def test_a_list_matches_repeated_iids_and_a_bgens_joined_ids(tmp_path):
    path = saved(tmp_path, "b 1\n")
    assert read_sample_list(path, cohort(["1", "1"], ["a", "b"])).tolist() == [False, True]
    assert read_sample_list(path, Samples("bgen", ["a_1", "b_1"], None)).tolist() == [False, True]


@pytest.mark.parametrize(
    "content",
    [
        "rs1,rs2;rs3\n1:5:A:C,T",
        "rs1, rs2;rs3, 1:5:A:C,T # and not rs9\n",
        '"","x"\n"1","rs1"\n"2","rs2;rs3"\n"3","1:5:A:C,T"\n',
        'SNP,proxy\r\nrs1,rs9\r\nrs2;rs3,rs9\r\n"1:5:A:C,T",\r\n',
        '"SNP" "proxy"\n"1" "rs1" "rs9"\n"2" "rs2;rs3" "rs9"\n"3" "1:5:A:C,T" NA\n',
        "##fileformat\n#CHROM\tPOS\tID\n1\t1\trs1\n1\t2\trs2;rs3\n1\t5\t1:5:A:C,T\n",
    ],
)
def test_each_list_names_the_same_variants(tmp_path, content):
    found = read_variant_list(saved(tmp_path, content))
    assert found.ids & {"rs1", "rs2;rs3", "1:5:A:C,T", "rs9"} == {"rs1", "rs2;rs3", "1:5:A:C,T"}
    assert not found.odd_words


KIN0 = "FID1\tID1\tFID2\tID2\tN_SNP\tHetHet\tIBS0\tKinship\n"
KIN = "FID\tID1\tID2\tN_SNP\tZ0\tPhi\tHetHet\tIBS0\tKinship\tError\nf\ta\tb\t9\t0.25\t0.25\t0.1\t0\t0.25\t0\n"


def test_both_halves_of_kings_output_are_read(tmp_path):
    samples = cohort(["a", "b", "c"], ["f", "f", "g"])
    between = saved(tmp_path, KIN0 + "f\tb\tg\tc\t9\t0.1\t0\t0.125\n", "king.kin0")
    assert read_kinship(between, samples) is None  # the genotypes must tell
    within = saved(tmp_path, KIN, "king.kin")
    assert kinship_files(between) == [between, within]
    for path in (between, within):
        kinship = read_kinship(path, samples)
        assert (kinship.pairs.tolist(), kinship.values.tolist()) == ([[0, 1], [1, 2]], [0.5, 0.25])


@pytest.mark.parametrize("header", [KIN0, "#FID1\tIID1\tFID2\tIID2\tNSNP\tKINSHIP\n"])
def test_a_kinship_header_alone_means_no_relatives(tmp_path, header):
    assert not len(read_kinship(saved(tmp_path, header, "k.kin0"), cohort(["a", "b"])).pairs)
