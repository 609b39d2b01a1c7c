"""Running a model: devices, processes, the store of results, progress, and passes that score it or look inside it."""
