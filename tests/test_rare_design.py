import numpy as np
import pytest
from support import read_bed, read_table, simulate

from gwas_mpi import GwasError


def test_rare_alleles_in_genes_double_the_risk(tmp_path):
    design = {"samples": 20_000, "variants": 700, "chromosomes": 2, "n_traits": 2, "prevalence": "0,0.05"}
    study = simulate(tmp_path, design="rare-variants", **design)
    (dosages, chromosome), genes = read_bed(study.geno[0]), read_table(study.extras["genes.tsv"])
    effects, traits = read_table(study.effects), read_table(study.pheno)
    assert all(len(set(chromosome[genes["gene"] == gene])) == 1 for gene in set(genes["gene"]))
    for trait, prevalence in (("Y1", 0.2), ("Y2", 0.05)):
        causal = np.isin(genes["rsid"], effects["rsid"][effects["trait"] == trait])
        assert (causal.sum(), len(set(genes["gene"][causal]))) == (100, 10)
        maf = np.nanmean(dosages[causal], axis=1) / 2
        assert (maf < 0.01).mean() > 0.8
        assert 0 < maf.min() < maf.max() < 0.05
        alleles, cases = np.nansum(dosages[causal], axis=0), traits[trait]
        assert cases.mean() == pytest.approx(prevalence, rel=0.1)
        assert cases[alleles == 1].mean() / cases[alleles == 0].mean() == pytest.approx(2, rel=0.2)
    np.testing.assert_allclose(effects["beta"], np.log(2), rtol=1e-5)


def test_too_few_rare_variants_are_refused(small, tmp_path):
    with pytest.raises(GwasError, match="under 1% frequency, but 10 are needed"):
        simulate(tmp_path, design="rare-variants", geno=small.geno)
