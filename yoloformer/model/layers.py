"""The convolution, norm and activation unit that the network is made of."""

from functools import partial

from torch import Tensor, nn

from yoloformer.model.mish import Mish


class ConvNormAct(nn.Module):
    """Convolution, batch norm, and Mish or LeakyReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, leaky: bool = False) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(outputs)
        if leaky:  # starts it mostly linear: the neck is deep and has no shortcuts, so its gradients would explode
            nn.init.ones_(self.get_parameter("norm.bias"))
        self.activation: nn.Module = nn.LeakyReLU(0.1, inplace=True) if leaky else Mish()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(x)))


ConvNormLeaky = partial(ConvNormAct, leaky=True)
