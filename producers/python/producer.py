"""Publish a FROSTT file, wait for a consumer, and print the model that it hands back.

python producers/python/producer.py examples/data/flights-3d.tns.gz flights.meta --parts 2
"""

import argparse
import sys

import shmbridge as sb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tensor", help="a FROSTT text file")
    parser.add_argument("meta", help="where to write the metadata file")
    parser.add_argument("--parts", type=int, default=2)
    parser.add_argument("--rank", type=int, default=16, help="the rank to ask for")
    parser.add_argument("--index-type", choices=["int32", "uint32", "int64", "uint64"])
    parser.add_argument("--interleaved", action="store_true", help="store coordinates as nnz x modes")
    parser.add_argument("--output", "-o", help="save the model here")
    args = parser.parse_args()

    layout = {"index_type": args.index_type, "interleaved": args.interleaved}
    with sb.publish(sb.read(args.tensor), parts=args.parts, meta=args.meta, rank=args.rank, **layout) as shared:
        print(f"published {shared.meta}; waiting for a consumer", file=sys.stderr)
        model = shared.wait()
    if args.output:
        sb.save_model(model, args.output)
    print(model, "with weights", model.weights.round(1).tolist())


if __name__ == "__main__":
    try:
        main()
    except sb.ShmBridgeError as error:
        sys.exit(f"producer: {error}")
