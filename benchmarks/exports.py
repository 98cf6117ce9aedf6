"""The score of each kind of export against PyTorch's. Usage: python -m benchmarks.exports DATASET RUN"""

import sys

from benchmarks.common import scores, workspace, yoloformer


def main() -> None:
    data, run = sys.argv[1:]
    kinds = {"onnx": (), "onnx --half": (), "openvino": (), "openvino --int8": (data,)}
    with workspace() as folder:
        for kind in (None, *kinds):
            model = folder / kind if kind else run
            exporting = ""
            if kind:
                seconds = yoloformer("export", run, "--out", model, "--format", *kind.split(), *kinds[kind]).seconds
                exporting = f", export {seconds:.0f} s"
            print(f"{kind or 'PyTorch':16} {scores(data, '--model', model)}{exporting}", flush=True)


if __name__ == "__main__":
    main()
