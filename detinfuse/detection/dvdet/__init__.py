"""DVDet (Jin et al., ICLR 2024): open-vocabulary detection that matches regions against text descriptors of classes.

DVDet extends a frozen pretrained detector, its *host*. It trains a context prompt, the host's heads, or both.
"""
