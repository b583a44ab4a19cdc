"""The versions of PyTorch Geometric's layers that are known, each with its first release.

A digest covers every source file that holds a function which the layer would run. To add a release:

1. Install it. ``python -m baracuda_torch._switch.pyg.known`` prints the lines that are missing.
2. Read what has changed in those layers and their helpers, and make ours do the same.
3. Add the lines, and run ``tests/switch/test_known_layers.py``.
"""

DIGESTS = {
    "d2fcad1db58845e9",  # CFConv 2.6.0
    "57808b8a45707817",  # GATConv 2.6.0
    "624ac5757edfd78f",  # GATv2Conv 2.6.0
    "42d34888c6dd1d0c",  # GINEConv 2.6.0
    "13cd97140b9433a4",  # GCNConv 2.6.0
    "18c26defda8edd5c",  # LGConv 2.6.0
    "e98d35439d2e2faa",  # APPNP 2.6.0
    "ec81f8201532125b",  # TAGConv 2.6.0
    "5ed04becc9d67dc0",  # SGConv 2.6.0
    "563044c8369d3f72",  # SAGEConv 2.6.0
    "ac1313f3ec7b0016",  # GraphConv 2.6.0
    "04a9774da2c2b020",  # GINConv 2.6.0
    "b24336701305c1b5",  # RGCNConv 2.6.0
    "127d6902c30c5a8e",  # PNAConv 2.6.0
    "a70ffd3ceaac9092",  # TransformerConv 2.6.0
    "bc654094463c6aff",  # CFConv 2.7.0
    "952d7b8d9dcf105a",  # GATConv 2.7.0
    "f16f239e3747a657",  # GATv2Conv 2.7.0
    "2d433a042574bf88",  # GINEConv 2.7.0
    "e6521483128167fb",  # GCNConv 2.7.0
    "2c8481dfc72bf544",  # LGConv 2.7.0
    "6a13552d44fbbede",  # APPNP 2.7.0
    "55219493e191739e",  # TAGConv 2.7.0
    "36f4ea94c589f61b",  # SGConv 2.7.0
    "db1985655dc88e08",  # SAGEConv 2.7.0
    "e4fc88868f1b2969",  # GraphConv 2.7.0
    "122efe9c7c860190",  # GINConv 2.7.0
    "9a74b3463b90acc3",  # RGCNConv 2.7.0
    "5794524f2d086c11",  # PNAConv 2.7.0
    "9da3506b2eedea5a",  # TransformerConv 2.7.0
    "d171d7d2194a2a26",  # CFConv 2.8.0
    "66ff29c075585936",  # GATConv 2.8.0
    "040641e3eb6e711d",  # GATv2Conv 2.8.0
    "9e5f18964836b408",  # GINEConv 2.8.0
    "17d6abe50a5c2cdb",  # GCNConv 2.8.0
    "10bf03c54668ec65",  # LGConv 2.8.0
    "77cecf06f2fcff2f",  # APPNP 2.8.0
    "8cceac4af4361f82",  # TAGConv 2.8.0
    "26ca9371dfd9c778",  # SGConv 2.8.0
    "1e37f0ae84e3fd55",  # SAGEConv 2.8.0
    "0dd8abc099b064e8",  # GraphConv 2.8.0
    "89e894693cfc3aff",  # GINConv 2.8.0
    "834773ef062590c9",  # RGCNConv 2.8.0
    "2e49a07fcfea6128",  # PNAConv 2.8.0
    "8613e1dd746feb62",  # TransformerConv 2.8.0
}
