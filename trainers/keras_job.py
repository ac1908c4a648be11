"""Keras's `fit`, with the `BackupAndRestore` callback."""

import keras
import progress


class Progress(keras.callbacks.Callback):
    epoch = None

    def on_epoch_begin(self, epoch, logs=None):
        if self.epoch is None:
            progress.started(epoch * progress.STEPS_PER_EPOCH)
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        progress.stepped(self.epoch * progress.STEPS_PER_EPOCH + batch + 1)


keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((progress.FEATURES,)),
        keras.layers.Dense(64, activation="tanh"),
        keras.layers.Dense(2, activation="softmax"),
    ]
)
model.compile(optimizer="adam", loss="sparse_categorical_crossentropy")
model.fit(
    progress.batches(),
    epochs=progress.EPOCHS,
    shuffle=False,
    verbose=2,
    callbacks=[keras.callbacks.BackupAndRestore(f"{progress.OUT}/backup"), Progress()],
)
model.save(f"{progress.OUT}/model.keras")
progress.finished({weight.path: weight.value for weight in model.weights})
