from pontryagin.optim.fast_emsa import FastEMSA
