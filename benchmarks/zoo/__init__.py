"""Other people's architectures at small sizes, each as a notebook would train it."""

from benchmarks.zoo import drivers, language, senses

ZOO = language.EXHIBITS | senses.EXHIBITS | drivers.EXHIBITS
