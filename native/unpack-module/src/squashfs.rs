//! Opens SquashFS with the xz and Zstandard decoders that the core has already.

use std::fs::File;
use std::io::{self, BufReader, Read};

use backhand::compression::{CompressionAction, Compressor, DefaultCompressor};
use backhand::kind::Kind;
use backhand::{BackhandError, FilesystemCompressor, FilesystemReader, MAX_BLOCK_SIZE, SuperBlock};
use lzma_rust2::XzReader;
use ruzstd::decoding::StreamingDecoder;

type Result<T> = std::result::Result<T, BackhandError>;

pub fn open(file: File, offset: u64) -> Result<FilesystemReader<'static>> {
    let kind = Kind::new_v4(&Decoders);
    FilesystemReader::from_reader_with_offset_and_kind(BufReader::new(file), offset, kind)
}

struct Decoders;

impl CompressionAction for Decoders {
    type Error = BackhandError;
    type Compressor = Compressor;
    type FilesystemCompressor = FilesystemCompressor;
    type SuperBlock = SuperBlock;

    fn decompress(&self, bytes: &[u8], out: &mut Vec<u8>, compressor: Compressor) -> Result<()> {
        let decoder: Box<dyn Read> = match compressor {
            Compressor::Xz => Box::new(XzReader::new(bytes, false)),
            Compressor::Zstd => Box::new(StreamingDecoder::new(bytes).map_err(io::Error::other)?),
            _ => return DefaultCompressor.decompress(bytes, out, compressor),
        };
        decoder.take(MAX_BLOCK_SIZE.into()).read_to_end(out)?;
        Ok(())
    }

    fn compress(&self, _: &[u8], _: FilesystemCompressor, _: u32) -> Result<Vec<u8>> {
        Err(io::Error::from(io::ErrorKind::Unsupported).into())
    }
}
