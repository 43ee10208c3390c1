import sys

from toy import make_model, train

if __name__ == "__main__":
    train(make_model(), loud="--loud" in sys.argv)
    print("finished with", sys.argv[1:])
