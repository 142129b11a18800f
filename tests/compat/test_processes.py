"""What can happen only once in a process."""

from pathlib import Path

from package.processes import output_of, run


def test_everything_works_with_the_behaviour_of_tensorflow_1():
    options = "-q", "-p", "no:cacheprovider", "-p", "compat.tensorflow1", "--ignore", __file__
    result = run("-m", "pytest", *options, Path(__file__).parent)
    assert result.returncode == 0, result.stdout + result.stderr


def test_compat_loads_on_first_use():
    output_of("""
        import sys
        import tf_blocksparse as bs
        assert "compat" in dir(bs) and not hasattr(bs, "never_there")
        assert not any(name.startswith("tf_blocksparse.compat") for name in sys.modules)
        assert bs.compat.ceil_div(7, 2) == 4
        from tf_blocksparse import compat
        assert compat is bs.compat is sys.modules["tf_blocksparse.compat"]
    """)
