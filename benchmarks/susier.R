# Runs susieR for the fine-mapping benchmarks. Files are raw little-endian arrays; susier.py reads and writes them.
suppressPackageStartupMessages(library(susieR))
arguments <- commandArgs(trailingOnly = TRUE)
folder <- arguments[2]

report <- function(name, fit, seconds = 0) {
  sets <- vapply(fit$sets$cs, paste, "", collapse = ",")
  cat(name, seconds, paste(fit$pip, collapse = ","), paste(sets, collapse = ";"), sep = "\t")
  cat("\n")
}

if (arguments[1] == "n3") {
  data(N3finemapping)
  writeBin(c(dim(N3finemapping$X), N3finemapping$X, N3finemapping$Y), file.path(folder, "n3.bin"))
  for (k in 1:2) report(k, susie(N3finemapping$X, N3finemapping$Y[, k]))
} else {
  for (path in list.files(folder, "\\.calls$", full.names = TRUE)) {
    y <- readBin(sub("calls$", "trait", path), "double", file.size(path))
    X <- matrix(as.double(readBin(path, "integer", file.size(path), size = 1)), nrow = length(y))
    seconds <- system.time(
      fit <- if (arguments[1] == "individual") susie(X, y) else {
        y <- y - mean(y)
        XtX <- crossprod(X) - length(y) * tcrossprod(colMeans(X))
        susie_suff_stat(XtX, drop(crossprod(X, y)), sum(y^2), length(y))
      },
      gcFirst = FALSE
    )[["elapsed"]]
    report(sub("\\.calls$", "", basename(path)), fit, seconds)
  }
}
