"""The training to time on each device."""

import dataclasses
import itertools


@dataclasses.dataclass(frozen=True)
class Row:
    network: str
    # Or "frozen", where all but the batch norms train, "head", where only the last layer does, or
    # "inference".
    work: str = "training"
    compiles: bool = True
    policy: str = "mixed_float16"
    batch: int = 128
    keras: str = "keras3"
    side: int = 224
    hides_batch: bool = False  # Its size is then unknown while tracing.
    # These two give an older GPU's graph and code path, on whatever GPU there is.
    channels_first: bool = False
    two_pass: bool = False
    megabytes: int = 0  # A cap on the GPU's memory, if any.
    # Imitates a slow host: while it is timed, each core has two other processes that never rest.
    is_host_busy: bool = False
    extra_variants: tuple[str, ...] = ()

    def __str__(self) -> str:
        mode = "xla" if self.compiles else "graph"
        flags = {"nchw": self.channels_first, "two_pass": self.two_pass}
        flags |= {"capped": bool(self.megabytes), "busy": self.is_host_busy}
        words = self.network, self.work, mode, self.keras, self.policy, f"b{self.batch}"
        return ",".join([*words, *(word for word, is_set in flags.items() if is_set)])

    @property
    def variants(self) -> list[str]:
        has_loop = self.keras == "keras3" and self.work != "inference" and self not in CPU
        clusters = not self.compiles and self not in CPU
        peers = ["stock", *["stock+loop"] * has_loop, *["autoclustered"] * clusters]
        return [*peers, "enable", *self.extra_variants]


_WORKS = ("training", "frozen", "inference")
_LEAN = ("recompute",)
_OLDER = Row("ResNet50", policy="float32", batch=64, channels_first=True)
_UNET = Row("unet", batch=16, side=256)
_ON_CPU = Row("ResNet50", compiles=False, policy="float32", batch=16, side=128)

GPU = [
    Row("DenseNet121", batch=64, extra_variants=_LEAN),
    Row("EfficientNetB0", extra_variants=_LEAN),
    Row("ResNet50", extra_variants=_LEAN),
    Row("MobileNetV2", extra_variants=_LEAN),
    Row("MobileNetV2", megabytes=3300, extra_variants=_LEAN),
    dataclasses.replace(_UNET, extra_variants=_LEAN),
    Row("activation_first", batch=256, side=64),
    Row("unet3d", batch=2, side=96),
    Row("ResNet50", two_pass=True),
    Row("ResNet50", policy="float32", batch=64),
    *(dataclasses.replace(_OLDER, work=work) for work in ("training", "frozen", "head")),
    dataclasses.replace(_OLDER, two_pass=True),
    dataclasses.replace(_OLDER, network="MobileNetV2"),
    dataclasses.replace(_OLDER, network="MobileNetV2", work="head", batch=32),
    dataclasses.replace(_UNET, policy="float32", channels_first=True, two_pass=True),
    Row("ResNet50", "frozen"),
    *(Row("ResNet50", "inference", policy=p) for p in ("mixed_float16", "mixed_bfloat16")),
    Row("ResNet50", batch=32),
    *(
        dataclasses.replace(_OLDER, network=network, batch=32, two_pass=True)
        for network in ("ResNet50", "MobileNetV2", "EfficientNetB0")
    ),
    *(Row(network, is_host_busy=True) for network in ("ResNet50", "MobileNetV2")),
    Row("ResNet50", compiles=False, extra_variants=_LEAN),
    Row("ResNet50", compiles=False, keras="tf_keras"),
    Row("ResNet50", "frozen", compiles=False),
    *(
        Row(network, compiles=compiles, batch=batch, side=side, extra_variants=_LEAN)
        for network, batch, side in (("diffusion_unet", 64, 64), ("instance_unet", 16, 256))
        for compiles in (True, False)
    ),
    Row("InceptionV3", policy="float32", batch=32, side=299, channels_first=True, two_pass=True),
    Row("small_convolutions", policy="float32", batch=32, side=32),
    Row("narrow_dense", policy="float32", batch=65536, side=4, hides_batch=True),
]

CPU = [
    dataclasses.replace(
        _ON_CPU,
        network=network,
        work=work,
        keras=keras,
        extra_variants=_LEAN if (work, keras) == ("training", "keras3") else (),
    )
    for keras, network, work in itertools.product(
        ("keras3", "tf_keras"), ("ResNet50", "MobileNetV2", "EfficientNetB0"), _WORKS
    )
]
CPU += [
    dataclasses.replace(
        _ON_CPU, network=network, batch=4, side=side, compiles=compiles, extra_variants=_LEAN
    )
    for network, side in (("diffusion_unet", 64), ("instance_unet", 128))
    for compiles in (False, True)
]
