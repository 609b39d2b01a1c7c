"""Reading the published STRATA-HeadQuotient release.

Its description lists the files, but not their tensor names or schemas. So each reader here accepts several forms,
records what it had to assume, and stops where two readings remain.
"""
