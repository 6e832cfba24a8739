"""This Lightning script learns to read handwritten digits. It never imports Tenure.

    pip install "tenure[lightning]" scikit-learn
    tenure run examples/lightning_digits.py --ranks 2

The images are the UCI set "Optical Recognition of Handwritten Digits", by E. Alpaydin and C.
Kaynak, as scikit-learn ships it.
"""

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class DigitClassifier(lightning.LightningModule):
    """A small convolutional network for images of 8 by 8 pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 32, 3),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(512, 10),
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        is_right = self.net(batch[0]).argmax(1) == batch[1]
        self.log("accuracy", is_right.float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main() -> None:
    lightning.seed_everything(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    digits = TensorDataset(images.float().view(-1, 1, 8, 8) / 16, labels)
    training, validation = random_split(digits, [0.8, 0.2])
    best = ModelCheckpoint(monitor="accuracy", mode="max")
    stopping = EarlyStopping("accuracy", mode="max", patience=5)
    trainer = lightning.Trainer(max_epochs=30, log_every_n_steps=5, callbacks=[best, stopping])
    trainer.fit(
        DigitClassifier(), DataLoader(training, 32, shuffle=True), DataLoader(validation, 128)
    )
    trainer.print(f"the best accuracy is {best.best_model_score:.3f}, in {best.best_model_path}")


if __name__ == "__main__":
    main()
