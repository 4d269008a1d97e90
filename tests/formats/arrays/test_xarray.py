"""xarray's arrays and numpy's masked arrays become tensors, and models become xarray's datasets."""

import numpy as np
import pytest
import xarray
from formats.arrays.samples import ARRAY, HOLED, IGNORE_LIBRARY_WARNINGS, WHOLE
from helpers import relative_error

import shmbridge as sb

pytestmark = IGNORE_LIBRARY_WARNINGS


def test_a_data_array_brings_its_labels_and_its_gaps():
    model = sb.decompose(ARRAY, 2)
    assert model.labels.names == ARRAY.dims
    assert model.labels["day"][2] == "2024-02-29"
    assert model.labels["depth"][1] == "0.1"
    assert relative_error(WHOLE, model[...]) < 1e-4
    assert sb.diagnose(model, ARRAY).explained > 0.9999
    assert sb.decompose(ARRAY.copy(data=WHOLE), 2, method="tucker").error < 1e-9
    assert relative_error(WHOLE, sb.decompose(ARRAY, 2, method="tucker")[...]) < 1e-4
    with pytest.raises(sb.InputError, match="needs every cell to be known"):
        sb.decompose(ARRAY, 2, stream="day")
    with pytest.raises(sb.InputError, match="pick one variable"):
        sb.as_tensor(xarray.Dataset({"a": ARRAY, "b": ARRAY}))


def test_masked_cells_are_missing_also_after_saving_and_over_the_bridge():
    masked = np.ma.masked_array(np.where(np.isnan(HOLED), -999, WHOLE), np.isnan(HOLED))
    sb.write(masked, "x.npz")
    expected = sb.decompose(HOLED, 2, missing="nan").fit
    assert sb.decompose(masked, 2).fit == sb.decompose(sb.read("x.npz"), 2).fit == expected
    with sb.publish(masked, 2, "x.meta", rank=2), sb.attach("x.meta") as x:
        assert sb.decompose(x).fit == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("fit", [{}, {"center": "dye"}, {"method": "tucker"}, {"method": "ht"}])
def test_results_come_back_labelled(fit):
    model = sb.decompose(ARRAY.copy(data=WHOLE), 2, **fit)
    frame = model.to_pandas("day")
    dataset = model.to_xarray()
    assert frame.loc["2024-02-29", 2] == model.factors[0][2, 1] == dataset["factor_day"].sel(day="2024-02-29")[1]
    assert dataset["depth"].values[1] == 0.1
    assert dataset.attrs["fit"] == model.fit
    if fit.get("method") != "ht":
        parts = dataset.get("weights", dataset.get("core")), *(dataset[f"factor_{name}"] for name in ARRAY.dims)
        rebuilt = xarray.dot(*parts, dim=parts[0].dims) + dataset.get("offsets", 0)
        assert rebuilt.transpose(*ARRAY.dims).values == pytest.approx(model[...])
    dataset.to_netcdf("model.nc")
    assert list(sb.Model([1], [np.ones((2, 1))], labels=[["007", "8"]]).to_pandas(0).index) == ["007", "8"]


def test_the_range_of_a_file_does_not_apply_to_values_computed_from_it(caplog):
    xarray.DataArray([[280.0, 290], [300, 310]], attrs={"valid_range": [200, 330]}).to_netcdf("x.nc")
    anomalies = xarray.load_dataarray("x.nc") - 295
    assert sb.as_tensor(anomalies.assign_attrs(valid_range=[200, 330])).array.tolist() == [[-15, -5], [5, 15]]
    assert "4 cells lie outside the array's valid range, and are kept" in caplog.text


def test_values_changed_in_place_are_kept_if_most_leave_the_range(caplog):
    kelvin = [[280, 290, 430], [np.nan] * 3]
    xarray.DataArray(kelvin, attrs={"valid_range": [150, 350]}).to_netcdf("x.nc")
    changed = xarray.load_dataarray("x.nc")
    copied = changed.copy(data=changed.values - 273)
    changed -= 273
    for celsius in changed, copied:
        caplog.clear()
        np.testing.assert_array_equal(sb.as_tensor(celsius).array, [[7, 17, 157], [np.nan] * 3])
        assert "2 cells lie outside the array's valid range, and are kept, since they are most" in caplog.text


def test_the_cure_for_a_range_that_does_not_apply(caplog):
    xarray.DataArray([[1.0, 2, 9]], attrs={"valid_max": 5}).to_netcdf("x.nc")
    array = xarray.load_dataarray("x.nc")
    np.testing.assert_array_equal(sb.as_tensor(array).array, [[1, 2, np.nan]])
    assert "to keep them, delete its attribute valid_max" in caplog.text
    assert sb.as_tensor(array.drop_encoding()).array.tolist() == [[1, 2, 9]]
    del array.attrs["valid_max"]
    assert sb.as_tensor(array).array.tolist() == [[1, 2, 9]]


def test_a_data_array_that_is_still_packed_is_unpacked():
    array = xarray.DataArray(np.int16([[2, -1]]), attrs={"_FillValue": -1, "scale_factor": 0.5})
    np.testing.assert_array_equal(sb.as_tensor(array).array, [[1, np.nan]])
