"""What looks wrong with a trait's results, in plain words, and what to do about it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gwas_mpi.core.records import Cause, Failure
from gwas_mpi.reporting import words
from gwas_mpi.reporting.chapter import Chapter, Note
from gwas_mpi.reporting.statistics import TAIL, Quantiles

_LEAST_VARIANTS = 1000
"""With fewer, lambda GC is too noisy to judge."""
_POLYGENIC_LAMBDA = 3
"""Above this even a heritable trait gets a warning, since confounding also passes for heritability."""
_RARE_CLASSES = (0, 1)
"""The classes of minor allele frequency under 1%."""
_FOLLOW_UPS = ("finemap", "lasso", "stability", "permute", "bootstrap")
_CONVERGENCE = {
    "run": "Its statistics could not be trusted, so it is not tested. Look for outliers, or for covariates that almost "
    "separate cases from controls; --inverse-normal, or the other --engine, may help.",
    "lasso": "The path is drawn all the same; those points are not exact solutions. A smaller --max-active may help.",
}


@dataclass(frozen=True)
class HowTested:
    no_model: bool = False
    one_region: bool = False

    @classmethod
    def of(cls, record: Mapping[str, Any] | None) -> "HowTested":
        options = record["options"] if record else {}
        return cls(bool(options.get("no_model")), bool(options.get("region")))


def of_records(records: Sequence[Mapping[str, Any]]) -> Iterator[Note]:
    """`records` come latest first."""
    for i, record in enumerate(records):
        earlier = [other["command"] for other in records[i + 1 :] if other["folder"] == record["folder"]]
        older = [command for command in earlier if command in _FOLLOW_UPS]
        if older and record["command"] in ("run", "test") and record["options"].get("overwrite"):
            heading = f"The results of {', '.join(f'`{name}`' for name in older)} are older than the associations."
            yield Note(heading, "Those have been overwritten since. If the inputs changed, run these again.")
            return


def of_failures(failed: Mapping[str, Failure], problems: Sequence[str]) -> Iterator[Note]:
    for command, failure in failed.items():
        reason = failure.message
        text = f"{reason[:1].upper()}{reason[1:]}."
        if failure.cause is Cause.NOT_CONVERGED:
            advice = _CONVERGENCE.get("run" if command == "fit" else command, "Treat its results with caution.")
            yield Note(f"A fit of `{command}` did not converge.", f"{text} {advice}", warns=True)
        else:
            yield Note(f"`{command}` could not analyse this trait in full.", text, warns=True)
    yield from (Note("A file could not be read.", problem, warns=True) for problem in problems)


def of_clumping(n_by_distance: int, n_significant: int, problems: Sequence[str]) -> Note:
    heading = f"{n_by_distance:,} of {n_significant:,} significant variants are clumped by distance alone."
    reason = "They are not in the genotypes at that position with those alleles, or are beyond the limit on reading."
    return Note(heading, f"The genotypes could not be read: {problems[0]}." if problems else reason)


def of_chapter(chapter: Chapter, how_tested: HowTested) -> Iterator[Note]:
    if chapter.quantiles and chapter.quantiles.n >= _LEAST_VARIANTS and not how_tested.one_region:
        yield from _of_lambda(chapter, chapter.quantiles, how_tested)
        yield from _of_rare_variants(chapter)
    elif chapter.quantiles:
        yield Note("λ GC says little here.", "It needs thousands of variants from across the genome.")
    summary = chapter.summary
    h2 = summary.get("h2")
    if h2 is not None and abs(h2 - 0.5) > 0.5 + 3 * (summary["h2_standard_error"] or 0):
        text = "Relatives or ancestry that share an environment can cause this, and so can a few very large effects."
        yield Note(f"The heritability estimate, {words.number(h2, '.2f')}, is outside 0 to 1.", text, warns=True)
    if summary.get("converged") and summary["sparsity"] is None:
        text = "No prior predicted held-out samples better than the covariates do, so the model adds no power here."
        yield Note("The trait has no polygenic predictor.", text)
    if unconverged := {row["region"] for row in chapter.sets or () if not row["converged"]}:
        text = "Their credible sets may be wrong. Try smaller loci, or a smaller --max-effects."
        yield Note(
            f"Fine-mapping did not converge at {words.counted(len(unconverged), 'locus', 'loci')}.", text, warns=True
        )
    errors = [step["cv_error"] for step in chapter.lasso if step["cv_error"] is not None]
    if len(errors) > 1 and errors[-1] == min(errors):
        text = "A denser model may predict better. Raise --max-active, or lower --lambda-ratio."
        yield Note("The lasso's cross-validated loss is still falling where its path ends.", text)


def _of_lambda(chapter: Chapter, tests: Quantiles, how_tested: HowTested) -> Iterator[Note]:
    # The median of n independent chi-squares has a relative error of 2.33 / sqrt(n); LD leaves about a third of n.
    leeway = 0.05 + 2 * 2.33 / math.sqrt(tests.n / 3)
    lambda_gc = tests.lambda_gc
    h2 = chapter.summary.get("h2") or 0
    h2_error = chapter.summary.get("h2_standard_error") or 0
    inflated = f"The statistics look inflated (λ GC = {lambda_gc:.2f})."
    causes = "ancestry or a batch effect that goes with the trait, and badly called variants"
    if lambda_gc < 1 / (1 + leeway):
        text = "The tests are conservative, as with few cases, very rare variants, or covariates that take up signal."
        yield Note(f"The statistics look deflated (λ GC = {lambda_gc:.2f}).", f"{text} That costs power, not validity.")
    elif lambda_gc <= 1 + leeway:
        return
    elif how_tested.no_model:
        text = "Plain regression does not allow for relatives, or for ancestry beyond the covariates."
        yield Note(inflated, f"{text} Use `run`, or `test --model`, before trusting any locus.", warns=True)
    elif lambda_gc > _POLYGENIC_LAMBDA or chapter.summary.get("h2") is None:
        yield Note(inflated, f"Very many true effects would do that, but first rule out {causes}.", warns=True)
    elif h2 > 2 * h2_error and (chapter.summary["held_out_r2"] or 0) > 0:
        yield Note(
            f"λ GC is {lambda_gc:.2f}, which need not mean confounding.",
            f"The trait is heritable (h² = {h2:.2f}), and many true effects raise the median statistic, the more so "
            "in large samples and where LD is long. The model allows for relatives and for the ancestry that it "
            "finds, but not for batch effects. The intercept of LD score regression can tell the two apart.",
        )
    else:
        text = f"The model found too little heritability to explain that. The usual causes are {causes}."
        yield Note(
            inflated, f"{text} Add batch, centre or array as covariates, and check the QQ plot's classes.", warns=True
        )


def _of_rare_variants(chapter: Chapter) -> Iterator[Note]:
    """True effects show first at common variants, so a heavier tail at rare ones is suspect."""
    rare = [part for c, part in chapter.classes.items() if c in _RARE_CLASSES]
    common = [part for c, part in chapter.classes.items() if c not in _RARE_CLASSES]
    common_rate = sum(part.n_in_tail for part in common) / max(sum(part.n for part in common), 1)
    expected = sum(part.n for part in rare) * max(10.0**-TAIL, common_rate)
    in_tail = sum(part.n_in_tail for part in rare)
    if in_tail >= 10 and in_tail > 3 * expected:
        yield Note(
            "Rare variants have more small p-values than common ones.",
            f"{in_tail:,} under 1% have p < {words.p_value(TAIL)}, where {expected:,.1f} would match the rest. Unless "
            f"they gather in a few genes, suspect calling errors. --min-mac leaves out the rarest.",
            warns=True,
        )
