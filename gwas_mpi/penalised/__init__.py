"""The lasso, with the mixed L1 and group L2 penalty, by greedy coordinate descent.

With standardised, mean-imputed variants, unpenalised covariates and disjoint groups G of weight w, it minimises

    mean loss + lambda [ sum_ungrouped |b_j| + m sum_grouped |b_j| + (1 - m) sum_G w_G |b_G|_2 ]

where the loss is half the squared error or the logistic loss. A pass over the genome (`genome`) names the groups
closest to entering. They make a working set (`workspace`), on which some lambdas are solved (`newton`). The next pass
checks those solutions against every other variant, and names the next working set (`tracer`). All models share each
pass (`solver`).
"""
