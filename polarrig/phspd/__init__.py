"""Read and write the layout of the Polarization Human Shape and Pose Dataset (Zou et al. 2020).

`dataset` is the reader and `writer` is the writer. The other modules each define one part of the
layout: paths, images, labels, calibration files, the manifest, the data card and the sample.
"""
