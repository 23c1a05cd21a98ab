"""What is analysed: the samples, traits, covariates and variants that a command's inputs and filters leave."""
