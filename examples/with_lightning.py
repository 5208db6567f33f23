"""FastEMSA under Lightning: return it from `configure_optimizers`, built on the module itself."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

import pontryagin as pt


class Regression(lightning.LightningModule):
    def __init__(self, make_optimizer=pt.FastEMSA):
        super().__init__()
        self.network, self.make_optimizer = pt.resnet_mlp(4, 1, depth=3), make_optimizer

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def sample(rows, seed):
    x = 2 * torch.rand(rows, 4, generator=torch.Generator().manual_seed(seed)) - 1
    return x, torch.sin(3 * x[:, :1] + 2 * x[:, 1:2] * x[:, 2:3]) * x[:, 3:].exp()


def train(make_optimizer=pt.FastEMSA, seed=0, epochs=20, resume_from=None, **options):
    torch.manual_seed(seed)
    module = Regression(make_optimizer)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(max_epochs=epochs, **quiet | options)
    trainer.fit(module, DataLoader(TensorDataset(*sample(4096, 0)), 256), ckpt_path=resume_from)
    return module.network


if __name__ == "__main__":
    x, y = sample(1000, 2)
    print(f"Test RMSE: {(train()(x) - y).square().mean().sqrt():.4f}")
