"""Driving a checkpoint index by hand."""


def admit(index, trial, number, result, requested=True):
    path = f"{trial}/checkpoint_{number:06d}"
    index.admit(index.label(path, trial, result, requested=requested))
    return path


def end_all(index):
    for folder in list(index.manifests):
        index.amend(folder, ended=True)
    return index.review()


def kept(index):
    return [entry for manifest in index.manifests.values() for entry in manifest.all_entries]
