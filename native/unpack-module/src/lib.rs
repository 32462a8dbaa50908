//! The Python module `avxscan.targets.native`. `avxscan/targets/native.pyi` documents it.

mod squashfs;
mod streams;

#[pyo3::pymodule]
mod native {
    use std::ffi::OsStr;
    use std::fs::File;
    use std::io::{BufReader, Read, Seek};
    use std::os::unix::ffi::OsStrExt;
    use std::path::PathBuf;

    use backhand::InnerNode;
    use pyo3::prelude::*;
    use rpm::{FileType, PackageMetadata, PackageReader};

    use crate::streams::{Add, PythonStream, add_file, as_damage};

    #[pyfunction]
    fn read_deb(path: PathBuf, add: Add) -> PyResult<()> {
        as_damage(|| {
            let mut archive = ar::Archive::new(BufReader::new(File::open(path)?));
            while let Some(member) = archive.next_entry() {
                let mut member = member?;
                let name = member.header().identifier().to_vec();
                let size = member.header().size();
                add_file(&add, OsStr::from_bytes(&name), size, &mut member)?;
            }
            Ok(())
        })
    }

    #[pyfunction]
    fn rpm_payload_offset(path: PathBuf) -> PyResult<u64> {
        as_damage(|| {
            let mut file = BufReader::new(File::open(path)?);
            PackageMetadata::parse(&mut file)?;
            Ok(file.stream_position()?)
        })
    }

    #[pyfunction]
    fn read_rpm(path: PathBuf, offset: u64, payload: Py<PyAny>, add: Add) -> PyResult<()> {
        as_damage(|| {
            let whole = File::open(path)?.take(offset).chain(PythonStream(payload));
            let mut package = PackageReader::parse(BufReader::new(whole))?;
            while let Some(mut member) = package.next_file()? {
                let (path, size) = (member.metadata.path(), member.metadata.size() as u64);
                match member.metadata.file_type() {
                    FileType::SymbolicLink => {
                        let target = member.metadata.linkto().unwrap_or_default();
                        add.call1((path.as_os_str(), 0, target))?;
                    }
                    // Of several hard links, one has the contents.
                    FileType::Regular if member.has_payload() => {
                        add_file(&add, path.as_os_str(), size, &mut member)?;
                    }
                    _ => {}
                }
                member.finish()?;
            }
            Ok(())
        })
    }

    #[pyfunction]
    fn read_squashfs(path: PathBuf, offset: u64, add: Add) -> PyResult<()> {
        as_damage(|| {
            let image = crate::squashfs::open(File::open(path)?, offset)?;
            for node in image.files() {
                let name = node.fullpath.as_os_str();
                match &node.inner {
                    InnerNode::File(file) => {
                        let size = file.file_len() as u64;
                        add_file(&add, name, size, &mut image.file(file).reader())?;
                    }
                    InnerNode::Symlink(to) => drop(add.call1((name, 0, to.link.as_os_str()))?),
                    _ => {}
                }
            }
            Ok(())
        })
    }
}
