"""The recording rig: one master, and one node for each sensor.

Subpackages, from the lowest layer to the highest:
    sensors: The driver interface and the vendor drivers.
    network: Wire messages, encryption keys and ZeroMQ connections.
    sync: Clock synchronization, trigger phase and camera latency.
    storage: Recordings on a node, and take logs and statistics on the master.
    node: The program on each capture PC.
    master: Recording sessions and the collection of takes into a study.
    ui: The operator's console and the live preview.

A node runs on Python 3.12, the last release that PySpin supports, with only the libraries in
requirements-node.txt.
"""
