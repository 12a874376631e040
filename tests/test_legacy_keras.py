from tests.support import run_python


def test_layer_and_fuse_under_tf_keras():
    run_python(
        """
        import sys, pytest
        from tf_fused_bn._keras import IS_LEGACY
        assert IS_LEGACY
        sys.exit(pytest.main(["-q", "tests/test_layer.py", "tests/test_fuse.py"]))
    """,
        TF_USE_LEGACY_KERAS="1",
    )
