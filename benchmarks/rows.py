"""The whole steps to time on each device."""

import dataclasses
import itertools


@dataclasses.dataclass(frozen=True)
class Row:
    network: str
    work: str = "training"  # Or "frozen", where all but the batch norms train, or "inference".
    compiles: bool = False
    policy: str = "mixed_float16"
    batch: int = 128
    keras: str = "keras3"
    side: int = 224

    def __str__(self) -> str:
        mode = "xla" if self.compiles else "graph"
        return f"{self.network},{self.work},{mode},{self.keras},{self.policy},b{self.batch}"


_WORKS = ("training", "frozen", "inference")

GPU = [
    Row("DenseNet121", compiles=True, batch=64),
    *(Row(name, compiles=True) for name in ("EfficientNetB0", "MobileNetV2", "custom")),
    *(Row("ResNet50", work, compiles=True) for work in _WORKS),
    *(Row("ResNet50", compiles=True, batch=batch) for batch in (8, 32)),
    Row("demo", compiles=True, policy="float32", batch=50, side=28),
    *(Row("ResNet50", work) for work in _WORKS),
    *(Row("ResNet50", batch=batch) for batch in (8, 32)),
    Row("ResNet50", policy="float32", batch=64),
    Row("MobileNetV2"),
    Row("ResNet50", keras="tf_keras"),
    Row("ResNet50", policy="float32", batch=64, keras="tf_keras"),
]

CPU = [
    Row(network, work, policy="float32", batch=16, keras=keras, side=128)
    for keras, network, work in itertools.product(
        ("keras3", "tf_keras"), ("ResNet50", "MobileNetV2", "EfficientNetB0"), _WORKS
    )
]
