"""The variance of a sum of influences: clusters, lags and leverage."""
