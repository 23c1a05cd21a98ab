"""Runs each GWAS peer on a `Job`."""

import shutil

import numpy as np
from tools import Outcome, read_table


def plink2(job, folder):
    outcome = Outcome()
    inputs = ["--bfile", job.geno, "--pheno", job.pheno, "--pheno-name", *job.traits, "--covar", job.covar]
    settings = ["--glm", "hide-covar", "--threads", job.threads, "--out", folder / "p", *["--1"] * job.binary]
    outcome.launch(["plink2", *inputs, *settings], job, folder)
    for trait in job.traits:
        t = read_table(next(folder.glob(f"p.{trait}.glm.{'logistic' if job.binary else 'linear'}*")))
        beta, z = (np.log(t["OR"]), t["Z_STAT"]) if job.binary else (t["BETA"], t["T_STAT"])
        outcome.add(job, trait, t["ID"], t["A1"], beta, z**2)
    return outcome


def regenie(job, folder):
    outcome = Outcome()
    shared = ["--phenoFile", job.pheno, "--phenoColList", ",".join(job.traits)]
    shared += ["--covarFile", job.covar, "--bsize", 1000, "--threads", job.threads, "--bt" if job.binary else "--qt"]
    outcome.launch(
        ["regenie", "--step", 1, "--bed", job.model_geno or job.geno, *shared, "--out", folder / "fit"], job, folder
    )
    second = ["--pred", folder / "fit_pred.list", "--out", folder / "r", *["--firth", "--approx"] * job.binary]
    outcome.launch(["regenie", "--step", 2, "--bed", job.geno, *shared, *second], job, folder)
    for trait in job.traits:
        t = read_table(folder / f"r_{trait}.regenie", " ")
        outcome.add(job, trait, t["ID"], t["ALLELE1"], t["BETA"], t["CHISQ"])
    return outcome


def kvik(job, folder):
    from scipy.stats import chi2

    outcome, table = Outcome(), read_table(job.pheno)
    chosen = ["FID", "IID", *job.traits]
    rows = zip(*(table[name] for name in chosen), strict=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pheno.txt").write_text(
        "".join(" ".join(map(str, row)).replace("nan", "NA") + "\n" for row in [chosen, *rows])
    )
    shared = ["--pheno", folder / "pheno.txt", "--covar", job.covar, "--max-threads", job.threads]
    shared += ["--mpheno", "ALL"] * (len(job.traits) > 1)
    outcome.launch(
        [
            "ldak",
            "--kvik-step1",
            folder / "k",
            "--bfile",
            job.model_geno or job.geno,
            *shared,
            *["--binary", "YES"] * job.binary,
        ],
        job,
        folder,
    )
    outcome.launch(["ldak", "--kvik-step2", folder / "k", "--bfile", job.geno, *shared], job, folder)
    for i, trait in enumerate(job.traits):
        t = read_table(folder / (f"k.step2.pheno{i + 1}.assoc" if len(job.traits) > 1 else "k.step2.assoc"))
        beta, error = (t["Approx_Log_OR"], t["Approx_SE"]) if job.binary else (t["Effect"], t["SE"])
        wald = (beta / error) ** 2
        statistic = np.where(t["Wald_P"] > 1e-300, chi2.isf(t["Wald_P"], 1), wald) if job.binary else wald
        outcome.add(job, trait, t["Predictor"], t["A1"], beta, statistic)
    return outcome


def bolt(job, folder):
    """Its effects are of another model than its statistics, so they are left out."""
    outcome, covariates = Outcome(), [f"--qCovarCol={name}" for name in list(read_table(job.covar))[2:]]
    shared = [f"--bfile={job.geno}", f"--phenoFile={job.pheno}", f"--covarFile={job.covar}", *covariates]
    shared += ["--lmmForceNonInf", "--LDscoresUseChip", "--verboseStats", f"--numThreads={job.threads}"]
    for trait in job.traits:
        outcome.launch(["bolt", *shared, f"--phenoCol={trait}", f"--statsFile={folder / 'b.tsv'}"], job, folder)
        t = read_table(folder / "b.tsv")
        outcome.add(job, trait, t["SNP"], t["ALLELE1"], np.nan, t["CHISQ_BOLT_LMM"])
    return outcome


def quickdraws(job, folder):
    """It needs FIDs to be unique, so it gets copies of the tables in which they are the IIDs.

    On simulated traits it is told the true heritability, since its own estimate fails on small files.
    """
    outcome, kind = Outcome(), ["--binary"] * job.binary
    folder.mkdir(parents=True, exist_ok=True)
    for suffix in (".bed", ".bim"):
        shutil.copy(f"{job.geno}{suffix}", folder / f"g{suffix}")
    ids = [line.split()[1] for line in job.geno.with_suffix(".fam").read_text().splitlines()]
    (folder / "g.fam").write_text("".join(f"{iid} {iid} 0 0 0 -9\n" for iid in ids))
    (folder / "unrelated.txt").write_text("".join(f"{iid}\t{iid}\n" for iid in ids))
    for name, table in (("pheno", read_table(job.pheno)), ("covar", read_table(job.covar))):
        names = job.traits if name == "pheno" else list(table)[2:]
        rows = [["FID", "IID", *names], *zip(table["IID"], *(table[n] for n in ["IID", *names]), strict=True)]
        (folder / name).write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    shared = ["--bed", folder / "g", "--covarFile", folder / "covar", *kind]
    (folder / "h2").write_text("0.4\n" * len(job.traits))
    known = ["--h2_file", folder / "h2"] * job.pheno.with_name("true_samples.tsv").exists()
    outcome.launch(
        ["quickdraws-step-1", *shared, *known, "--phenoFile", folder / "pheno", "--out", folder / "q"], job, folder
    )
    second = ["--out_step1", folder / "q", "--unrel_sample_list", folder / "unrelated.txt", "--out", folder / "t"]
    outcome.launch(["quickdraws-step-2", *shared, *second, "--num_threads", job.threads], job, folder)
    for trait in job.traits:
        t = read_table(next(folder.glob(f"t.{trait}.sumstats*")))
        outcome.add(job, trait, t["SNP"], t["A1"], t["BETA"], t["CHISQ"])
    return outcome


def installed_peers():
    peers = {"PLINK 2": ("plink2", plink2), "REGENIE": ("regenie", regenie), "LDAK-KVIK": ("ldak", kvik)}
    peers |= {"BOLT-LMM": ("bolt", bolt), "Quickdraws": ("quickdraws-step-1", quickdraws)}
    return {name: runner for name, (program, runner) in peers.items() if shutil.which(program)}
