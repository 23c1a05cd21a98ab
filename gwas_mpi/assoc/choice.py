"""Which test a family of traits gets."""

from gwas_mpi.assoc.base import AssociationTest
from gwas_mpi.assoc.linear import LinearTest
from gwas_mpi.assoc.logistic import LogisticTest
from gwas_mpi.core.families import BINOMIAL, GAUSSIAN, Family

TEST_OF: dict[Family, type[AssociationTest]] = {GAUSSIAN: LinearTest, BINOMIAL: LogisticTest}
