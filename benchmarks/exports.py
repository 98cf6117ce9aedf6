"""The score of each kind of export against PyTorch's. Usage: python -m benchmarks.exports DATASET RUN"""

import json
import sys

from benchmarks.common import workspace, yoloformer


def main() -> None:
    data, run = sys.argv[1:]
    kinds = {"onnx": (), "onnx --half": (), "openvino": (), "openvino --int8": (data,)}
    with workspace() as folder:
        for kind in (None, *kinds):
            model, exporting = folder / kind if kind else run, ""
            if kind:
                seconds = yoloformer("export", run, "--out", model, "--format", *kind.split(), *kinds[kind]).seconds
                exporting = f", export {seconds:.0f} s"
            scored = yoloformer("eval", data, "--model", model, "--json")
            scores = json.loads(scored.output)
            print(
                f"{kind or 'PyTorch':16} mAP50 {scores['voc']:.4f}, COCO AP {scores['coco']['AP']:.4f}; "
                f"eval {scored.seconds:.0f} s{exporting}",
                flush=True,
            )


if __name__ == "__main__":
    main()
