cimport cython


def project(const cython.floating[:, ::1] x, const cython.floating[:, ::1] directions, cython.floating[:, ::1] out):
    with nogil:
        if cython.floating is float:
            active.project32(&x[0, 0], x.shape[0], x.shape[1], &directions[0, 0], directions.shape[0], &out[0, 0])
        else:
            active.project64(&x[0, 0], x.shape[0], x.shape[1], &directions[0, 0], directions.shape[0], &out[0, 0])
